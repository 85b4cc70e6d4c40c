"""Zero-mean noise on actions."""

import torch
from torch import Tensor

from hgru_gym.agent.settings import AgentSettings

# Ornstein-Uhlenbeck noise with the usual theta of 0.15 keeps this much of its last value.
_PERSISTENCE = {"gaussian": 0.0, "ornstein-uhlenbeck": 0.85}


def next_noise(
    settings: AgentSettings, last: Tensor, first_step: Tensor, generator: torch.Generator
) -> Tensor:
    """Noise [rows, actions] with the same spread at each step, drawn afresh on a `first_step`."""
    kept = _PERSISTENCE[settings.exploration] * ~first_step[:, None]
    fresh = torch.randn(last.shape, generator=generator, device=last.device) * settings.noise
    return kept * last + (1 - kept**2).sqrt() * fresh
