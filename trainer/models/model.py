"""An opened model, wherever it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.memory.skeleton import stored_tensors
from trainer.weights import UNQUANTISED, LazyTensor, Weights


@dataclass(frozen=True)
class Model:
    name: str
    """As the user gave it."""
    family: Family
    weights: Callable[[str], Weights]
    """A component's tensors under diffusers' names. For a hub model, the first call downloads them."""
    tokenizer: Callable[[str], Any]
    """Takes an encoder's `tokenizer`."""
    stored_dtype: Callable[[str], torch.dtype | None]
    """The type of a component's files, or None if they are not on this machine. Downloads nothing."""
    stored_forms: Callable[[str], dict[str, str]] = lambda component: {}
    """`storage.stored_forms` of a component that is on this machine. Downloads nothing."""
    training_adapter: Weights = field(default_factory=dict)
    """What the denoiser has on while it is trained, and at no other time."""
    notes: tuple[str, ...] = ()
    """What a plan for it should tell the user."""

    def with_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))

    def weights_for(self, component: str, module: nn.Module) -> dict[str, LazyTensor]:
        """The tensor for each of an unmodified module's stored tensors, checked for its shape and type."""
        stored, part, found = self.weights(component), self.family.part(component), {}
        for name, parameter in stored_tensors(module).items():
            tensor = next((stored[spelling] for spelling in part.spellings(name) if spelling in stored), None)
            if tensor is None or tensor.shape != tuple(parameter.shape):
                problem = "lacks" if tensor is None else "has the wrong shape for"
                raise BadInput(
                    f"The {component} of {self.name} {problem} {name}.",
                    "Its weights do not match its config. Download it again, or use an unquantised copy.",
                )
            if parameter.is_floating_point() and not tensor.dtype.is_floating_point:
                raise BadInput(f"The {component} of {self.name} is quantised to integers, as in {name}.", UNQUANTISED)
            found[name] = tensor
        # Encoders' files often hold a decoder or a head besides. A denoiser needs all of its own.
        if component == self.family.denoiser:
            used = {spelling for name in module.state_dict() for spelling in part.spellings(name)}
            if unused := [name for name in stored if name.endswith((".weight", ".bias")) and name not in used]:
                raise BadInput(
                    f"The {component} of {self.name} holds {unused[0]}, for which its config has no place.",
                    "Use the config.json that was saved with these weights.",
                )
        return found
