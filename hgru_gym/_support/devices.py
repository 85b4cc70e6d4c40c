"""Choosing a torch device."""

import numpy as np
import torch

from hgru_gym.errors import InputError

_ACCELERATOR_BATCHES = 8


def resolve_device(device: str | torch.device) -> torch.device:
    """`device` if it can be used; for `auto`, a GPU if there is one."""
    if device == "auto":
        # Apple's MPS is passed over: it lacks float64, which the directions need.
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Device {device!r} cannot be used ({cause}): try 'auto'.") from error


def batch_size(on_cpu: int, device: torch.device) -> int:
    """A CPU works best on what fits its cache; an accelerator needs more to stay busy."""
    return on_cpu if device.type == "cpu" else on_cpu * _ACCELERATOR_BATCHES


def on_host(values: torch.Tensor) -> np.ndarray:
    """For a large tensor: a GPU writes it straight to pinned memory, with no staging copy."""
    if values.is_cuda:
        device, values = values.device, values.to("cpu", non_blocking=True)
        torch.cuda.current_stream(device).synchronize()
    return values.numpy(force=True)
