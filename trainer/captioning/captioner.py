"""A vision-language model in its place on the device, answering for a batch of pictures."""

from collections.abc import Sequence

import torch
from PIL import Image
from transformers import GenerationConfig

from trainer.captioning.instructions import Instruction
from trainer.captioning.model import VisionLanguageModel
from trainer.captioning.sizes import Blocks, widened_outside_blocks
from trainer.captioning.steering import Steering
from trainer.captioning.wording import Answer
from trainer.devices.transport import Transport
from trainer.memory.placement import Layout, place
from trainer.weights import Weights


class Captioner:
    def __init__(self, model: VisionLanguageModel, weights: Weights, layout: Layout, transport: Transport) -> None:
        self._model, self._dtype, self._transport = model, layout.dtype, transport
        self._end_tokens = model.end_tokens()
        self._network = network = model.skeleton()
        sources = widened_outside_blocks(model.sources(network, weights), network, layout.dtype)
        place(network, sources, Blocks.of(network).all, layout, transport)
        # In place of the model's own settings, which usually sample.
        network.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=self._end_tokens, pad_token_id=model.processor.tokenizer.pad_token_id
        )

    @torch.no_grad()
    def answers(self, views: Sequence[Image.Image], instructions: Sequence[Instruction]) -> list[Answer]:
        inputs = {
            name: self._transport.to_device(tensor, self._dtype if tensor.is_floating_point() else None)
            for name, tensor in self._model.inputs(views, instructions).items()
        }
        steering = Steering(instructions, self._model.processor.tokenizer, self._end_tokens)
        most_tokens = max(instruction.most_tokens for instruction in instructions)
        self._network.generate(**inputs, max_new_tokens=most_tokens, logits_processor=[steering], use_cache=True)
        return steering.answers()
