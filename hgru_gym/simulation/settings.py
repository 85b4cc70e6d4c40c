"""What `hgru simulate` assumes, and how much it trains and plays."""

from dataclasses import dataclass

from hgru_gym.envs.rewards import SLATE_SIZE
from hgru_gym.envs.settings import RewardSetting
from hgru_gym.envs.simulator.settings import SimSettings
from hgru_gym.errors import require_range


@dataclass(frozen=True)
class SimulationSettings:
    """What is assumed of the user, and how much the agents train and play.

    Args:
        pull: The factor on the odds of each item on the slate. The agents train under it.
        other_pulls: The same agents are also compared under each of these, as in [2,10].
        reward: What the agents train for: `events`, `clicks`, `value`, `novelty`, or the import
            path of a function.
        slate_size: The items on a slate.
        signals: Take the candidates from the signals, and not from the model alone.
        gamma: The far-sighted agent's discount. The myopic one's is 0.
        steps: Simulated events that each agent trains on.
        episodes: Sessions that each policy plays in a comparison.
        seed: Seeds the agents and the draws.
    """

    pull: float = SimSettings.pull
    other_pulls: tuple[float, ...] = (2.0, 10.0)
    reward: RewardSetting = SimSettings.reward
    slate_size: int = SLATE_SIZE
    signals: bool = False
    gamma: float = 0.97
    steps: int = 300_000
    episodes: int = 4000
    seed: int = 0

    def __post_init__(self) -> None:
        require_range(self, "gamma", 0, 1)
        require_range(self, "steps episodes", 1)
        require_range(self, "seed", 0, 2**32 - 2)
        object.__setattr__(self, "reward", self.env(self.pull).reward)
        for pull in self.other_pulls:
            self.env(pull)

    def env(self, pull: float) -> SimSettings:
        return SimSettings("slate", self.reward, pull, self.slate_size, self.signals)
