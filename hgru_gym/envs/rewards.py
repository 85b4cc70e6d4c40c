"""Rewards: the `Outcome` that they read, the built-in ones, and how any of them is called."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.imports import resolve
from hgru_gym.data.log import Log
from hgru_gym.errors import InputError, require
from hgru_gym.models.ranking import gains

_NO_VALUES = (
    "This log has no values: name their column, as in --data.value_column price, or give a "
    "catalogue that has them with --items."
)
_NO_TYPES = "This log has no event types: name their column with --data.event_column."
# Tables of a log's items and events, cached by the function that makes them and by device.
_tables: WeakKeyDictionary[Log, dict[tuple[Callable, torch.device], Tensor]] = WeakKeyDictionary()


class Outcome:
    """A batch of rankings, with the item that the user took after each. Each has a row.

    Args:
        log: The log whose items these are.
        rank: The target's rank, from 1. Ranks are truncated at one past the deepest.
        target: The item that the user took, as an index into `item_ids`.
        cutoff: How many items a slate has.
        slate: The top items [rows, cutoff], best first, or a function that computes them.
        events: Each target's event in `log`, which gives its `value` and `type`. Without, a target
            has its item's usual value and the log's commonest type.

    Examples:
        ```python
        import gymnasium as gym

        import hgru_gym


        def novel_hits(outcome: hgru_gym.Outcome):
            return outcome.hit * outcome.item_novelty[outcome.target]


        env = gym.make("HGRU4REC-Boost-v0", run="runs/shop", reward=novel_hits)
        env.reset(seed=0)
        reward = env.step(env.action_space.sample())[1]
        ```
    """

    def __init__(
        self,
        log: Log,
        rank: Tensor,
        target: Tensor,
        cutoff: int,
        slate: Tensor | Callable[[], Tensor],
        events: Tensor | None = None,
    ) -> None:
        self.log = log
        self.rank = rank
        self.target = target
        self.cutoff = cutoff
        self._slate = slate
        self._events = events

    @cached_property
    def slate(self) -> Tensor:
        """[rows, cutoff] The top items, best first."""
        return self._slate() if callable(self._slate) else self._slate

    @property
    def hit(self) -> Tensor:
        """Whether the target is ranked within the cutoff."""
        return self.rank <= self.cutoff

    @cached_property
    def value(self) -> Tensor:
        """The target's value, such as its price. It is zero where the log gives none."""
        if self._events is None:
            return self.item_values[self.target]
        return self._table(_event_values)[self._events]

    @cached_property
    def type(self) -> Tensor:
        """What the choice ended as, as an index into `type_names`."""
        if self._events is None:
            return self._table(_usual_type).repeat(len(self.target))
        return self._table(_event_types)[self._events].long()

    @property
    def item_values(self) -> Tensor:
        """[items] The catalogue's value, or else the mean in the training sessions, or zero."""
        return self._table(_item_values).clone()

    @property
    def item_novelty(self) -> Tensor:
        """[items] The item's self-information in the `environment` sessions, scaled to [0, 1]."""
        return self._table(_item_novelty).clone()

    @property
    def item_ids(self) -> list[str]:
        """The log's id of each item index."""
        return self.log.item_ids

    @property
    def type_names(self) -> list[str]:
        """The names of the log's event types."""
        if self.log.type_names is None:
            raise InputError(_NO_TYPES)
        return self.log.type_names

    def is_type(self, *names: str) -> Tensor:
        """Return whether each target's type is one of `names`."""
        unknown = [name for name in names if name not in self.type_names]
        require(not unknown, f"The log has no event type {unknown}: it has {self.type_names}.")
        return torch.isin(self.type, self.type.new_tensor(list(map(self.type_names.index, names))))

    def _table(self, make: Callable[[Log], np.ndarray]) -> Tensor:
        tables, key = _tables.setdefault(self.log, {}), (make, self.rank.device)
        if key not in tables:
            tables[key] = torch.as_tensor(make(self.log), device=self.rank.device)
        return tables[key]


Reward = Callable[[Outcome], Tensor]
# The rewards that read the rank alone, and their default cutoffs.
ACCURACY = {"hit": 5, "mrr": 20, "ndcg": 20}
SLATE_SIZE = 5  # the default cutoff of any other reward
REWARDS: dict[str, Reward] = {
    "hit": lambda outcome: gains("hit", outcome.rank, outcome.cutoff),
    "mrr": lambda outcome: gains("mrr", outcome.rank, outcome.cutoff),
    "ndcg": lambda outcome: gains("ndcg", outcome.rank, outcome.cutoff),
    "value": lambda outcome: outcome.hit * outcome.value,
    "novelty": lambda outcome: outcome.hit * outcome.item_novelty[outcome.target],
}
# Only a simulated user can be made to click, or to stay.
SIMULATED = REWARDS | {
    "clicks": REWARDS["hit"],
    "events": lambda outcome: torch.ones_like(outcome.rank, dtype=torch.float32),
}


class NamedFunction(str):
    """A reward function inside settings. It acts as its name, so only that name is stored."""

    function: Reward

    def __deepcopy__(self, memo: dict) -> str:
        return str(self)


def named(reward: str | Reward, built_in: Iterable[str] = REWARDS) -> str:
    """Return `reward` as settings hold it. An import path is checked, but not imported."""
    if callable(reward):
        inner = getattr(reward, "func", reward)  # of a partial
        inner = inner if hasattr(inner, "__qualname__") else type(inner)
        name = NamedFunction(f"{inner.__module__}.{inner.__qualname__}")
        name.function = reward
        return name
    require(
        isinstance(reward, str) and (reward in built_in or "." in reward or ":" in reward),
        f"Unknown reward {reward!r}: choose one of {', '.join(built_in)}, or give a function or "
        "its import path, such as shop.rewards.margin.",
    )
    return reward


def compute_rewards(reward: str | Reward, outcome: Outcome, real: Tensor | None = None) -> Tensor:
    """Return each row's reward, as float32 [rows]. Rows outside the mask `real` get zero.

    A user's function has its result checked, which syncs with the device.
    """
    name = named(reward, SIMULATED)
    rewards = SIMULATED[name](outcome) if name in SIMULATED else _call(name, outcome)
    rewards = rewards if real is None else rewards.where(real, 0)
    require(
        name in SIMULATED or bool(rewards.isfinite().all()),
        f"The reward {name} returned NaN or infinity: make it finite for every outcome.",
    )
    return rewards


def require_usable(reward: str, log: Log) -> None:
    """Raise if `reward` is a path that does not import, or needs data that `log` lacks."""
    if reward in SIMULATED:
        none = torch.zeros(0, dtype=torch.long)
        compute_rewards(reward, Outcome(log, none, none, 1, none[:, None]))
        require(
            reward != "value" or bool(_event_values(log).any()),
            "Every value in this log is empty or zero, so the reward `value` can earn nothing: "
            "name another column with --data.value_column.",
        )
    else:
        given_object("reward", reward)


def _call(name: str, outcome: Outcome) -> Tensor:
    function = given_object("reward", name)
    shape, device = outcome.rank.shape, outcome.rank.device
    # Copies, so that a function which works in place spoils no rank.
    outcome.rank = outcome.rank.clone()
    outcome.target = outcome.target.clone()
    try:
        with torch.no_grad():
            rewards = function(outcome)
    except FloatingPointError:
        raise  # the policy diverged, and its slate has no order
    except Exception as error:
        cause = error if isinstance(error, InputError) else repr(error)
        raise InputError(f"The reward {name} failed: {cause}") from error
    is_array = isinstance(rewards, Tensor | np.ndarray)
    given = f"shape {tuple(rewards.shape)}" if is_array else f"a {type(rewards).__name__}"
    require(
        is_array and rewards.shape == shape,
        f"The reward {name} returned {given}: return a tensor of shape {tuple(shape)}, with a "
        "number for each row of the outcome.",
    )
    if isinstance(rewards, np.ndarray):
        require(
            rewards.dtype.kind in "biuf",
            f"The reward {name} returned {rewards.dtype} values: return numbers.",
        )
        rewards = torch.from_numpy(rewards.astype(np.float32))
    return rewards.detach().to(device, torch.float32)


def given_object(kind: str, path: str) -> Any:
    """Return the reward or the user that a caller gave. It is imported if only its `path` was."""
    if isinstance(path, NamedFunction):
        return path.function
    try:
        return resolve(path)
    except Exception as error:
        raise InputError(
            f"The {kind} {path} cannot be imported ({error!r}): give a path in the current folder "
            "or in an installed package, or from Python the object itself."
        ) from error


def usual_values(log: Log, split: str) -> np.ndarray:
    """Return each item's value in the catalogue, or else its mean in `split`, or else NaN."""
    values = np.full(log.n_items, np.nan, np.float32)
    if log.event_values is not None:
        events = log.events(log.sessions(split))
        events = events[~np.isnan(log.event_values[events])]
        counts = np.bincount(log.items[events], minlength=log.n_items)
        sums = np.bincount(log.items[events], log.event_values[events], log.n_items)
        np.divide(sums, counts, values, where=counts > 0)
    if log.item_values is not None:
        listed = np.flatnonzero(~np.isnan(log.item_values))
        values[listed] = log.item_values[listed]
    return values


def _item_values(log: Log) -> np.ndarray:
    require(log.has_values, _NO_VALUES)
    return np.nan_to_num(usual_values(log, "train"))


def _event_values(log: Log) -> np.ndarray:
    if log.event_values is None:
        return _item_values(log)[log.items]
    return np.nan_to_num(log.event_values)


def _item_novelty(log: Log) -> np.ndarray:
    counts = log.support(log.sessions("environment"))
    return (1 - np.log1p(counts) / np.log1p(max(counts.sum(), 1))).astype(np.float32)


def _event_types(log: Log) -> np.ndarray:
    if log.event_outcomes is None:
        raise InputError(_NO_TYPES)
    return log.event_outcomes


def _usual_type(log: Log) -> np.ndarray:
    return np.array([np.bincount(_event_types(log)).argmax()])
