"""Greedy decoding that keeps an answer to its instruction's sentences, and ends it if it goes round in circles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.captioning.instructions import Instruction
from trainer.captioning.wording import Answer, ends_a_sentence, is_looping


class Steering:
    """A logits processor for `generate`. It chooses each row's next token, and keeps what it chose.

    Asked for three sentences, a small model writes six about the subject's fur. Told how each begins, it cannot.
    """

    def __init__(self, instructions: Sequence[Instruction], tokenizer: Any, end_tokens: Sequence[int]) -> None:
        self._rows = [_Row(instruction, tokenizer, end_tokens) for instruction in instructions]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        chosen = [row.next_token(best) for row, best in zip(self._rows, scores.argmax(-1).tolist(), strict=True)]
        places = torch.tensor(chosen, device=scores.device)[:, None]
        return torch.full_like(scores, -torch.inf).scatter_(1, places, 0.0)

    def answers(self) -> list[Answer]:
        return [row.answer() for row in self._rows]


class _Row:
    def __init__(self, instruction: Instruction, tokenizer: Any, end_tokens: Sequence[int]) -> None:
        self._instruction, self._tokenizer, self._end_tokens = instruction, tokenizer, end_tokens
        self._opening = tokenizer.encode(instruction.opening, add_special_tokens=False)
        self._opening_length = len(tokenizer.decode(self._opening, skip_special_tokens=True))
        self._unused_openings = list(instruction.later_openings)
        self._tokens: list[int] = []
        self._dictated: list[int] = []
        self._has_ended, self._is_cut = False, True

    def next_token(self, best: int) -> int:
        if not self._has_ended and not self._dictated:
            self._consider(best)
        if self._has_ended:
            return self._end_tokens[0]
        self._tokens.append(self._dictated.pop(0) if self._dictated else best)
        return self._tokens[-1]

    def answer(self) -> Answer:
        return Answer(self._text(self._tokens), self._is_cut)

    def _consider(self, best: int) -> None:
        text, wants_to_end = self._text(self._tokens), best in self._end_tokens
        # The token after a full stop tells a sentence's end from the middle of `3.5`.
        around_the_gap = text[-1:] + self._text([*self._tokens, best])[len(text) :][:1]
        goes_on_apart = wants_to_end or any(map(str.isspace, around_the_gap))
        sentence_is_over = bool(self._instruction.later_openings) and goes_on_apart and ends_a_sentence(text.rstrip())
        if sentence_is_over and self._unused_openings:
            self._dictated = self._tokenizer.encode(f" {self._unused_openings.pop(0)}", add_special_tokens=False)
        elif sentence_is_over or wants_to_end:
            self._has_ended, self._is_cut = True, text.endswith(self._instruction.later_openings)
        elif is_looping(text):
            self._has_ended = True

    def _text(self, tokens: list[int]) -> str:
        # Decoded behind the opening, since some tokenizers drop the space that a text starts with.
        return str(self._tokenizer.decode(self._opening + tokens, skip_special_tokens=True))[self._opening_length :]
