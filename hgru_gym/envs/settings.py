"""An env's settings: what an action does, when one is due, and what it earns."""

from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
from torch import Tensor

from hgru_gym.data.log import Histories, Log
from hgru_gym.envs.rewards import ACCURACY, REWARDS, SIMULATED, SLATE_SIZE, named
from hgru_gym.envs.strategies import STRATEGIES, Strategy
from hgru_gym.envs.users import UserSettings
from hgru_gym.errors import require, require_choice, require_range
from hgru_gym.models.backbone import Backbone, Recurrent
from hgru_gym.models.ranking import CUTOFF
from hgru_gym.sessions import SessionBatch
from hgru_gym.signals.selection import FROM_MODEL

SIMULATED_USER = "hgru_gym.SimulatedUser"
EpisodeKind = Literal["session", "user"]
if TYPE_CHECKING:
    NameOrCallable = Any  # a name or a callable goes in, and a name is read
else:
    NameOrCallable = str  # as flags and config files give it
# In the simulator a decision is due after every event, and earns its own reward.
REPLAY_ONLY = {"cutoff": None, "paired": False, "interval": 1, "min_step": 1, "min_sessions": 1}
SIMULATOR_ONLY = ("impatience", "attention", "churn", "user", "slate_size")


@dataclass(frozen=True)
class EnvSettings(UserSettings):
    """What an action does, when one is due and what it earns.

    Args:
        strategy: What an action does: `boost`, `slate`, `item`, `residual`, `memory`, `noise` or
            `gate`.
        reward: What a target earns, averaged over those up to the next decision: `hit`, `mrr`,
            `ndcg`, `value`, `novelty`, or a function of an `Outcome` or its import path. The
            simulator also has `clicks` and `events`.
        cutoff: A worse rank earns nothing of a built-in reward, and a slate has as many items.
            Null is 20 for `mrr` and `ndcg`, and 5 otherwise.
        paired: Subtract what the neutral policy earns on the same targets.
        interval: Events from one decision to the next.
        min_step: Events before a session's first decision. At 1, `boost` and `slate` with signals
            also decide before the first event, if the interval is 1 too.
        min_sessions: Decisions begin in this session of a user.
        carry: The perturbed state also feeds the GRU. If off, it only ranks the next item.
        value_signal: `boost` gets one more action, which weighs the item's value. Null is off,
            but on for the run's own agent if its reward is `value` or a function. `slate` always
            observes the value.
        episode: One `session`, or a `user`'s sessions of the split in order. With carry, the
            perturbed state then feeds the user GRU, and so the user's later sessions.
        signals: `slate` and `item` take their candidates from the signals, and observe those. If
            off, the candidates are the model's top items, which is several times faster. Null is
            on for `slate` in replay, and otherwise off.
        user: The import path of the `User` who responds to slates, such as
            `hgru_gym.SimulatedUser`. Null is log replay.
        slate_size: With a user, the number of items on a slate.

    Examples:
        ```python
        import gymnasium as gym

        env = gym.make("hgru_gym:HGRU4REC-Boost-v0", run="runs/shop", reward="hit", cutoff=10)
        print(env.unwrapped.options.settings)
        ```
    """

    strategy: str = "boost"
    reward: NameOrCallable = "ndcg"
    cutoff: int | None = None
    paired: bool = True
    interval: int = 1
    min_step: int = 1
    min_sessions: int = 1
    carry: bool = False
    value_signal: bool | None = None
    episode: EpisodeKind = "session"
    signals: bool | None = None
    user: NameOrCallable | None = None
    slate_size: int = SLATE_SIZE

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.simulated:
            self._set_up_simulator()
        for name in () if self.simulated else SIMULATOR_ONLY:
            require(
                getattr(self, name) == getattr(EnvSettings, name),
                f"Log replay does not take {name}: name a `user` to simulate, or leave it out.",
            )
        require_choice("strategy", self.strategy, STRATEGIES)
        rewards = SIMULATED if self.simulated else REWARDS
        object.__setattr__(self, "reward", named(self.reward, rewards))
        require_choice("episode", self.episode, get_args(EpisodeKind))
        for name in ("paired", "carry"):
            require_choice(f"value of {name}", getattr(self, name), (True, False))
        kind = STRATEGIES[self.strategy]
        for name, implied in (("signals", kind.signals), ("value_signal", kind.value_signal)):
            require_choice(f"value of {name}", value := getattr(self, name), (True, False, None))
            require(
                name in kind.options or value in (None, implied),
                f"The {self.strategy} strategy does not take {name}={value}: leave it out.",
            )
        for name in ("interval", "min_step", "min_sessions", "slate_size", "reward_cutoff"):
            whole = isinstance(getattr(self, name), int | np.integer)
            require(whole, f"{name.removeprefix('reward_')} must be a whole number.")
        require_range(self, "min_step min_sessions", 1)
        require_range(self, "interval", 1, 10_000)
        if self.cutoff is not None:
            require_range(self, "cutoff", 1, kind.deepest_cutoff)

    def _set_up_simulator(self) -> None:
        if isinstance(self.user, type):
            object.__setattr__(self, "user", named(self.user))
        for name, value in REPLAY_ONLY.items():
            require(
                getattr(self, name) in (value, getattr(EnvSettings, name)),
                f"The simulator does not take {name}: leave it out.",
            )
            object.__setattr__(self, name, value)
        require_range(self, "slate_size", 1, FROM_MODEL)
        require(
            self.attention is None or len(self.attention) == self.slate_size,
            f"attention needs a probability for each of the slate's {self.slate_size} positions.",
        )

    def __deepcopy__(self, memo: dict) -> "EnvSettings":
        return self  # it never changes, and a copy of its reward would be the name alone

    @property
    def action_strategy(self) -> Strategy:
        """The strategy that `strategy` names, with its options."""
        kind: Any = STRATEGIES[self.strategy]
        by_default = kind.scores_each_candidate and not self.simulated
        signals = by_default if self.signals is None else self.signals
        return _build(kind, signals, bool(self.value_signal))

    @property
    def simulated(self) -> bool:
        """Whether a `User` responds to slates, in place of the log."""
        return self.user is not None

    @property
    def has_own_reward(self) -> bool:
        """Whether the reward is a user's function."""
        return self.reward not in SIMULATED

    @property
    def spans_sessions(self) -> bool:
        """Whether an episode holds several of a user's sessions."""
        return self.episode == "user"

    @property
    def first_step(self) -> int:
        """The number of events before a session's first decision."""
        opens = self.action_strategy.acts_before_first_item and self.min_step == self.interval == 1
        return 0 if opens and not self.simulated else self.min_step

    @property
    def reward_cutoff(self) -> int:
        """The cutoff, or its default for the reward."""
        if self.simulated:
            return self.slate_size
        return ACCURACY.get(self.reward, SLATE_SIZE) if self.cutoff is None else self.cutoff

    @property
    def deepest_rank(self) -> int:
        """Ranks are truncated at one past this."""
        return max(CUTOFF, self.reward_cutoff)

    def for_agent(self) -> "EnvSettings":
        """Return these settings with the value signal on, if the reward may need it.

        An env leaves that choice to its user, because its spaces must not change with the reward.
        """
        may_need = self.reward == "value" or self.has_own_reward
        if (
            self.value_signal is None
            and may_need
            and "value_signal" in self.action_strategy.options
        ):
            return replace(self, value_signal=True)
        return self

    def require_fits(self, backbone: type[Backbone]) -> None:
        """Raise if these settings need a recurrent state that `backbone` does not have."""
        require(
            issubclass(backbone, Recurrent)
            or not (self.carry or self.spans_sessions or self.action_strategy.needs_recurrent),
            f"{backbone.__name__} has no state to carry on: pass carry=False, with an episode "
            "of one session and any strategy but gate.",
        )

    def decisions(self, log: Histories, sessions: np.ndarray) -> np.ndarray:
        """Return how many decisions each of the logged `sessions` holds."""
        counts = -(-np.maximum(log.session_lengths[sessions] - self.first_step, 0) // self.interval)
        return counts * (log.past_counts[sessions] + 1 >= self.min_sessions)

    def playable(self, log: Log, split: str) -> np.ndarray:
        """Return the sessions of `split` that hold a decision, or raise if there is none."""
        if self.action_strategy.signals:
            _ = log.times  # raises if the log has none
        sessions = log.sessions(split)
        sessions = sessions[self.decisions(log, sessions) > 0]
        require(
            len(sessions) > 0,
            f"No session of the {split} split has a decision: none has more than {self.min_step} "
            f"events and is at least its user's number {self.min_sessions}. Lower min_step or "
            "min_sessions, or bring a larger log.",
        )
        return sessions

    def is_due(self, sessions: SessionBatch) -> Tensor:
        """Return [rows, 1] whether a decision is due in each session, if it goes on."""
        steps = sessions.length.numpy(force=True) - self.first_step
        earlier = sessions.source.histories.past_counts[sessions.sessions]
        due = (steps >= 0) & (steps % self.interval == 0) & (earlier + 1 >= self.min_sessions)
        return sessions.source.model.tensor(due[:, None])


@cache
def _build(kind: type[Strategy], signals: bool, value_signal: bool) -> Strategy:
    given = {"signals": signals, "value_signal": value_signal}
    return kind(**{name: given[name] for name in kind.options})


def simulator_settings(strategy: str = "slate", **given: Any) -> EnvSettings:
    """Return the simulator's default settings for a strategy, with some of them `given`."""
    return replace(EnvSettings(strategy, "clicks", user=SIMULATED_USER), **given)


def default_settings(strategy: str) -> EnvSettings:
    """Return a strategy's default settings in replay."""
    return EnvSettings(strategy, **EnvSettings(strategy).action_strategy.defaults)
