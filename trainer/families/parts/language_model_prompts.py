"""The words that a pipeline puts around a caption for a language model, and a small tokenizer that knows them."""

from dataclasses import dataclass, replace
from typing import Any

_START, _END, _PAD = "<|im_start|>", "<|im_end|>", "<|endoftext|>"
_SPECIAL = (_START, _END, "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
_WHOLE_WORDS = ("<think>", "</think>", "user", "assistant", "\n\n")
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{{ message.content if message.content is string else message.content[0].text }}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)


@dataclass(frozen=True)
class Template:
    """Spelled out, because a single file brings no chat template. Counts are of Qwen's own tokens."""

    opening: str = ""
    closing: str = ""
    kept_tokens: int = 0
    """How many of its tokens the denoiser sees."""
    dropped_tokens: int = 0
    """How many at the start it does not."""
    keeps_closing: bool = False
    """A caption that is too long is cut before the closing. Otherwise the whole text is cut."""
    empty_caption: str = ""

    def ids(self, tokenizer: Any, caption: str, most: int) -> list[int]:
        """`most` does not count the dropped tokens."""
        text, room = self.opening + (caption or self.empty_caption), self.dropped_tokens + most
        if not self.keeps_closing:
            return tokenizer(text + self.closing, verbose=False).input_ids[:room]
        closing = tokenizer(self.closing).input_ids
        return tokenizer(text, verbose=False).input_ids[: room - len(closing)] + closing


PLAIN = Template()
CHAT = Template(f"{_START}user\n", f"{_END}\n{_START}assistant\n", kept_tokens=8)
CHAT_WITHOUT_THINKING = Template(CHAT.opening, f"{CHAT.closing}<think>\n\n</think>\n\n", kept_tokens=12)


def with_system_prompt(prompt: str, tokens: int, drops_user_line: bool) -> Template:
    """A chat that begins with a system message, which is `tokens` long with its markers and is dropped afterwards."""
    user_line = 3 if drops_user_line else 0
    return replace(
        CHAT,
        opening=f"{_START}system\n{prompt}{_END}\n{CHAT.opening}",
        kept_tokens=CHAT.kept_tokens - user_line,
        dropped_tokens=tokens + user_line,
        keeps_closing=True,
    )


def small_tokenizer(template: Template) -> Any:
    """A token for each byte, and just enough longer ones that the template has as many as with Qwen's tokenizer."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    vocabulary = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), _PAD])}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template=_CHAT_TEMPLATE)
    tokenizer.add_tokens(list(_SPECIAL), special_tokens=True)
    tokenizer.add_tokens(list(_WHOLE_WORDS))
    counted = sum(len(tokenizer(text).input_ids) for text in (template.opening, template.closing))
    if excess := counted - template.kept_tokens - template.dropped_tokens:
        tokenizer.add_tokens([template.opening.removeprefix(_START)[: excess + 1]])
    return tokenizer
