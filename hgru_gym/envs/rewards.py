"""What a ranking earns: the `Outcome` that a reward reads, the built-in rewards, and the one way
to call any of them."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.imports import resolve
from hgru_gym.data.log import Log
from hgru_gym.envs import facts
from hgru_gym.errors import InputError, require
from hgru_gym.ranking import gains

# By log, and then by maker and device.
_tables: WeakKeyDictionary[Log, dict[tuple[Callable, torch.device], Tensor]] = WeakKeyDictionary()


class Outcome:
    """Some rankings, and the item that the user took after each. Tensors have a row for each.

    Args:
        log: The log whose items these are.
        rank: The target's rank, from 1. The one past the deepest stands for all that are worse.
        target: The item that the user took, as an index into `item_ids`.
        cutoff: How many items a slate has.
        slate: The top items [rows, cutoff], best first, or a function that computes them.
        events: Each target's event in `log`, which gives its `value` and `type`. Without, a target
            has its item's usual value and the log's commonest type.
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
        self.log, self.rank, self.target, self.cutoff = log, rank, target, cutoff
        self._slate, self._events = slate, events

    @cached_property
    def slate(self) -> Tensor:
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
        return self._table(facts.event_values)[self._events]

    @cached_property
    def type(self) -> Tensor:
        """What the choice ended as, as an index into `type_names`."""
        if self._events is None:
            return self._table(facts.usual_type).repeat(len(self.target))
        return self._table(facts.event_types)[self._events].long()

    @property
    def item_values(self) -> Tensor:
        """[items] The catalogue's value, or else the mean in the training sessions, or zero."""
        return self._table(facts.item_values).clone()

    @property
    def item_novelty(self) -> Tensor:
        """[items] Minus the log of the item's share of the `environment` events, scaled so that
        an item with none has 1."""
        return self._table(facts.item_novelty).clone()

    @property
    def item_ids(self) -> list[str]:
        return self.log.item_ids

    @property
    def type_names(self) -> list[str]:
        require(self.log.type_names is not None, facts.NO_TYPES)
        return self.log.type_names or []

    def is_type(self, *names: str) -> Tensor:
        """Whether each target's type is one of `names`."""
        unknown = [name for name in names if name not in self.type_names]
        require(not unknown, f"The log has no event type {unknown}: it has {self.type_names}.")
        return torch.isin(self.type, self.type.new_tensor(list(map(self.type_names.index, names))))

    def _table(self, make: Callable[[Log], np.ndarray]) -> Tensor:
        tables, key = _tables.setdefault(self.log, {}), (make, self.rank.device)
        if key not in tables:
            tables[key] = torch.as_tensor(make(self.log), device=self.rank.device)
        return tables[key]


Reward = Callable[[Outcome], Tensor]
# The rewards that read the rank alone, and their usual cutoffs.
ACCURACY = {"hit": 5, "mrr": 20, "ndcg": 20}
SLATE_SIZE = 5  # the usual cutoff of any other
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
    """A function in settings. It is its name, which is all that `asdict` leaves to be stored."""

    function: Reward

    def __deepcopy__(self, memo: dict) -> str:
        return str(self)


def named(reward: str | Reward, built_in: Iterable[str] = REWARDS) -> str:
    """`reward` as settings hold it. An import path is checked for its form, and not imported."""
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


def checked(reward: str | Reward, outcome: Outcome, real: Tensor | None = None) -> Tensor:
    """What each row earns, as float32 [rows]. Rows outside the mask `real` earn zero.

    A user's function is checked, which waits for the device. A built-in one never waits.
    """
    name = named(reward, SIMULATED)
    earned = SIMULATED[name](outcome) if name in SIMULATED else _call(name, outcome)
    earned = earned if real is None else earned.where(real, 0)
    require(
        name in SIMULATED or bool(earned.isfinite().all()),
        f"The reward {name} returned NaN or infinity: make it finite for every outcome.",
    )
    return earned


def require_usable(reward: str, log: Log) -> None:
    """Refuse now a path that does not import, or a built-in reward that `log` cannot give."""
    if reward in SIMULATED:
        none = torch.zeros(0, dtype=torch.long)
        checked(reward, Outcome(log, none, none, 1, none[:, None]))
        require(
            reward != "value" or bool(facts.event_values(log).any()),
            "Every value in this log is empty or zero, so the reward `value` can earn nothing: "
            "name another column with --data.value_column.",
        )
    elif not isinstance(reward, NamedFunction):
        _imported(reward)


def _call(name: str, outcome: Outcome) -> Tensor:
    function = name.function if isinstance(name, NamedFunction) else _imported(name)
    shape, device = outcome.rank.shape, outcome.rank.device
    # Copies, so that a function which works in place spoils no rank.
    outcome.rank, outcome.target = outcome.rank.clone(), outcome.target.clone()
    try:
        with torch.no_grad():
            earned = function(outcome)
    except FloatingPointError:
        raise  # the policy diverged, and its slate has no order
    except Exception as error:
        cause = error if isinstance(error, InputError) else repr(error)
        raise InputError(f"The reward {name} failed: {cause}") from error
    is_array = isinstance(earned, Tensor | np.ndarray)
    given = f"shape {tuple(earned.shape)}" if is_array else f"a {type(earned).__name__}"
    require(
        is_array and earned.shape == shape,
        f"The reward {name} returned {given}: return a tensor of shape {tuple(shape)}, with a "
        "number for each row of the outcome.",
    )
    if isinstance(earned, np.ndarray):
        require(
            earned.dtype.kind in "biuf",
            f"The reward {name} returned {earned.dtype} values: return numbers.",
        )
        earned = torch.from_numpy(earned.astype(np.float32))
    return earned.detach().to(device, torch.float32)


def _imported(path: str) -> Any:
    try:
        return resolve(path)
    except Exception as error:
        raise InputError(
            f"The reward {path} cannot be imported ({error!r}): give the path of a function in the "
            "current folder or in an installed package, or from Python the function itself."
        ) from error
