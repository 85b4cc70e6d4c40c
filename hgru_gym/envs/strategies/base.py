"""What a strategy declares."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from hgru_gym.data.log import offsets, ranges
from hgru_gym.model.trace import Trace

if TYPE_CHECKING:
    from hgru_gym.envs.replay.dynamics import Cursor, Replay


class Strategy:
    """How an action in [-1, 1] changes the next ranking. Zero must change nothing."""

    defaults: Mapping[str, Any] = {}  # of `EnvSettings`
    # Name: meaning, for each value of an action. With none, it has a value per hidden unit.
    actions: Mapping[str, str] = {}
    # Name: bounds. Features do not depend on the states' basis, so an actor that reads them
    # transfers between models. With none, the actor reads the states.
    features: Mapping[str, tuple[float, float]] = {}
    one_sided = False  # a negative action is neutral too
    needs_recurrent = False

    def action_size(self, hidden_size: int) -> int:
        return len(self.actions) or hidden_size

    def row_floats(self, hidden_size: int) -> int:
        """About how many numbers a row of the tables holds, with room to work."""
        return 2 * hidden_size

    def precompute(
        self, trace: Trace, sessions: np.ndarray, skipped: np.ndarray
    ) -> dict[str, Tensor]:
        """Tables of what no action can change: `states`, any `features`, and what `apply` needs.
        They have a row for each event of `sessions`, but for the first `skipped` of each."""
        lengths = trace.log.session_lengths[sessions]
        rows = ranges(offsets(lengths)[:-1] + skipped, lengths - skipped)
        return {"states": trace.states(sessions)[trace.model.tensor(rows)]}

    def apply(self, replay: "Replay", cursor: "Cursor", action: Tensor) -> Tensor:
        """The perturbed states [rows, H]."""
        raise NotImplementedError
