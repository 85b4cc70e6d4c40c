"""`boost`, with the item's value as one more signal."""

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log
from hgru_gym.envs.facts import usual_values
from hgru_gym.envs.strategies.base import ActionFamily
from hgru_gym.envs.strategies.boost import Boost
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.model.trace import Trace
from hgru_gym.signals.table import LEVELS

_LOG_REACH = 3  # a value counts up to e^3 times the median's, and down to as small a part


class ValuedBoost(Boost):
    """No other signal tells a dear item from a cheap one, and the ranking that earns most is by
    log chance plus log value."""

    actions = {**Boost.actions, "item_value": "the log of the item's usual value"}
    families = {**Boost.families, "item": ActionFamily("what the item is worth", ("item_value",))}

    def precompute(
        self, trace: Trace, sessions: np.ndarray, skipped: np.ndarray
    ) -> dict[str, Tensor]:
        tables = super().precompute(trace, sessions, skipped)
        levels = trace.model.derived(_levels, trace.everyone)
        values = levels[tables["candidates"].long().clamp(max=len(levels) - 1)]
        return tables | {"signals": torch.cat([tables["signals"], values[:, None]], 1)}


def _levels(model: FrozenModel, log: Log) -> Tensor:
    """Each item's signal, by the sessions that the model was fitted on, and last that of any later
    item. One of unknown value counts as the median item."""
    values = np.append(usual_values(log, model.split), np.nan)
    median = np.median(values[values > 0]) if (values > 0).any() else 1.0
    ratios = np.nan_to_num(values / median, nan=1).clip(np.exp(-_LOG_REACH), np.exp(_LOG_REACH))
    return model.tensor(np.rint((1 + np.log(ratios) / _LOG_REACH) * LEVELS).astype(np.uint8))
