"""What is assumed of the simulated user, what an action does, and what it earns."""

from dataclasses import dataclass
from numbers import Integral

from hgru_gym.envs.rewards import SIMULATED, SLATE_SIZE, named
from hgru_gym.envs.settings import RewardSetting
from hgru_gym.envs.simulator.strategies import SLATE_STRATEGIES, SlateStrategy
from hgru_gym.errors import require, require_choice, require_range
from hgru_gym.signals.candidates import FROM_MODEL

MOST_PULL = 1000


@dataclass(frozen=True)
class SimSettings:
    """What is assumed of the simulated user, what an action does, and what it earns.

    Args:
        strategy: What an action is: `slate`, `item` or `boost`.
        reward: What an event earns: `events`, `clicks`, `value`, `novelty`, or a function of an
            `Outcome` or its import path.
        pull: The factor on the odds of each item on the slate. At 1 the user ignores the slate.
        slate_size: The items on a slate.
        signals: Take the candidates from the signals, and show those. Off, they are the model's
            best, which is several times faster. Null is on for `boost` alone.
    """

    strategy: str = "slate"
    reward: RewardSetting = "events"
    pull: float = 5.0
    slate_size: int = SLATE_SIZE
    signals: bool | None = None

    def __post_init__(self) -> None:
        require_choice("strategy", self.strategy, SLATE_STRATEGIES)
        object.__setattr__(self, "reward", named(self.reward, SIMULATED))
        require_range(self, "pull", 1 / MOST_PULL, MOST_PULL)
        require(isinstance(self.slate_size, Integral), "slate_size must be a whole number.")
        require_range(self, "slate_size", 1, FROM_MODEL)
        require_choice("value of signals", self.signals, (None, True, False))
        require(
            self.reads_signals or not self.acting.needs_signals,
            f"The {self.strategy} strategy weighs the signals: leave `signals` out.",
        )

    def __deepcopy__(self, memo: dict) -> "SimSettings":
        return self  # it never changes, and a copy of its reward would be the name alone

    @property
    def acting(self) -> SlateStrategy:
        return SLATE_STRATEGIES[self.strategy]

    @property
    def reads_signals(self) -> bool:
        return self.acting.needs_signals if self.signals is None else self.signals
