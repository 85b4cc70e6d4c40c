"""What an action does, when one is due and what it earns."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.envs.rewards import ACCURACY, REWARDS, SLATE_SIZE, named
from hgru_gym.envs.strategies import STRATEGIES, WITH_VALUES, Strategy
from hgru_gym.errors import require, require_choice, require_range
from hgru_gym.model.backbone import Backbone, Recurrent
from hgru_gym.ranking import CUTOFF

EpisodeKind = Literal["session", "user"]
if TYPE_CHECKING:
    RewardSetting = Any  # a name or a function goes in, and a name is read
else:
    RewardSetting = str  # as flags and config files give it


@dataclass(frozen=True)
class EnvSettings:
    """What an action does, when one is due and what it earns.

    Args:
        strategy: What an action does: `boost`, `memory`, `noise` or `gate`.
        reward: What a target earns, averaged over those up to the next decision: `hit`, `mrr`,
            `ndcg`, `value`, `novelty`, or a function of an `Outcome` or its import path.
        cutoff: A worse rank earns nothing of a built-in reward, and a slate has as many items.
            Null is 20 for `mrr` and `ndcg`, and 5 otherwise.
        paired: Subtract what the neutral policy earns on the same targets.
        interval: Events from one decision to the next.
        min_step: Events before a session's first decision. At 1, `boost` also decides before the
            first event, if the interval is 1 too.
        min_sessions: Decisions begin in this session of a user.
        carry: The perturbed state also feeds the GRU; off, it only ranks the next item.
        value_signal: `boost` gets one more action, which weighs the item's value. Null is off,
            but on for the run's own agent if its reward is `value` or a function.
        episode: One `session`, or a `user`'s sessions of the split in order. With carry, the
            perturbed state then feeds the user GRU, and so the user's later sessions.
    """

    strategy: str = "boost"
    reward: RewardSetting = "ndcg"
    cutoff: int | None = None
    paired: bool = True
    interval: int = 1
    min_step: int = 1
    min_sessions: int = 1
    carry: bool = False
    value_signal: bool | None = None
    episode: EpisodeKind = "session"

    def __post_init__(self) -> None:
        require_choice("strategy", self.strategy, STRATEGIES)
        object.__setattr__(self, "reward", named(self.reward))
        require_choice("episode", self.episode, get_args(EpisodeKind))
        for name in ("paired", "carry"):
            require_choice(f"value of {name}", getattr(self, name), (True, False))
        require_choice("value of value_signal", self.value_signal, (True, False, None))
        if self.value_signal:
            require(
                self.strategy in WITH_VALUES,
                f"value_signal is for {', '.join(WITH_VALUES)} alone: leave it out.",
            )
        for name in ("interval", "min_step", "min_sessions", "reward_cutoff"):
            whole = isinstance(getattr(self, name), int | np.integer)
            require(whole, f"{name.removeprefix('reward_')} must be a whole number.")
        require_range(self, "min_step min_sessions", 1)
        require_range(self, "interval", 1, 10_000)
        if self.cutoff is not None:
            require_range(self, "cutoff", 1, self.acting.deepest_cutoff)

    def __deepcopy__(self, memo: dict) -> "EnvSettings":
        return self  # it never changes, and a copy of its reward would be the name alone

    @property
    def has_own_reward(self) -> bool:
        return self.reward not in REWARDS

    def for_agent(self) -> "EnvSettings":
        """With the value signal wherever the reward may need it. An env leaves that to its user,
        as its spaces must not change with the reward."""
        may_need = self.reward == "value" or self.has_own_reward
        if self.value_signal is None and may_need and self.strategy in WITH_VALUES:
            return replace(self, value_signal=True)
        return self

    @property
    def acting(self) -> Strategy:
        return (WITH_VALUES if self.value_signal else STRATEGIES)[self.strategy]

    @property
    def spans_sessions(self) -> bool:
        return self.episode == "user"

    def require_fits(self, backbone: type[Backbone]) -> None:
        require(
            issubclass(backbone, Recurrent)
            or not (self.carry or self.spans_sessions or self.acting.needs_recurrent),
            f"{backbone.__name__} has no state to carry on: pass carry=False, with an episode "
            "of one session and any strategy but gate.",
        )

    @property
    def first_step(self) -> int:
        """The events before a session's first decision."""
        return 0 if self.acting.opens and self.min_step == self.interval == 1 else self.min_step

    @property
    def reward_cutoff(self) -> int:
        if self.cutoff is not None:
            return self.cutoff
        return ACCURACY.get(self.reward, SLATE_SIZE)

    @property
    def deepest_rank(self) -> int:
        """Worse ranks are not told apart."""
        return max(CUTOFF, self.reward_cutoff)

    def decisions(self, log: Log, sessions: np.ndarray) -> np.ndarray:
        """How many decisions each session holds."""
        counts = -(-np.maximum(log.session_lengths[sessions] - self.first_step, 0) // self.interval)
        return counts * (log.past_counts[sessions] + 1 >= self.min_sessions)

    def is_due(self, seen: np.ndarray, earlier_sessions: np.ndarray) -> np.ndarray:
        """Whether a decision comes after `seen` events, in a session that goes on."""
        on_beat = (seen >= self.first_step) & ((seen - self.first_step) % self.interval == 0)
        return on_beat & (earlier_sessions + 1 >= self.min_sessions)

    def playable(self, log: Log, split: str) -> np.ndarray:
        """The sessions of `split` that hold a decision."""
        if self.acting.needs_times:
            _ = log.times
        sessions = log.sessions(split)
        sessions = sessions[self.decisions(log, sessions) > 0]
        require(
            len(sessions) > 0,
            f"No session of the {split} split has a decision: none has more than {self.min_step} "
            f"events and is at least its user's number {self.min_sessions}. Lower min_step or "
            "min_sessions, or bring a larger log.",
        )
        return sessions


def default_settings(strategy: str) -> EnvSettings:
    return EnvSettings(strategy, **EnvSettings(strategy).acting.defaults)
