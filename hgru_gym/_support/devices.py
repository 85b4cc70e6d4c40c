"""Choosing a torch device."""

import torch

from hgru_gym.errors import InputError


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
