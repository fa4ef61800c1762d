"""Bringing one stored weight to the device."""

import torch
from torch import Tensor

from trainer.devices.transport import Transport
from trainer.weights import LazyTensor, times_scales


def load_weight(tensor: LazyTensor, transport: Transport, dtype: torch.dtype) -> Tensor:
    """Scaled values travel as they are stored and are expanded on the device, which is far quicker at it."""
    if tensor.scaled is None:
        return transport.to_device(tensor.read(), dtype)
    values, scales = tensor.scaled.values.read(), tensor.scaled.scales.read()
    return times_scales(transport.to_device(values), transport.to_device(scales)).to(dtype)
