"""A caller's queries, events, ids and times, and the warnings about unknown ids."""

import inspect
import re
import warnings
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from time import time_ns
from typing import Any, NamedTuple

import numpy as np

from hgru_gym.errors import InputError, require

Id = str | int | float
_EPOCH = datetime.fromtimestamp(0, UTC)
_OWN_FRAMES = ("hgru_gym.", "torch.", "contextlib")
_MAX_REMEMBERED_WARNINGS = 1000
_warned: dict[Any, Any] = {}


class UnknownItemsWarning(UserWarning):
    """Some items are not in the run's catalogue, and were skipped. `items` lists them."""

    def __init__(self, items: list[str]) -> None:
        super().__init__(
            f"Skipped {len(items)} item(s) that the run does not know: {_some(items)}."
        )
        self.items = items


class UnknownUsersWarning(UserWarning):
    """Some users are not in the run, and were taken as new. `users` lists them."""

    def __init__(self, users: list[str]) -> None:
        super().__init__(f"{len(users)} user(s) not in the run, taken as new: {_some(users)}.")
        self.users = users


def warn(warning: Warning) -> None:
    """Warn at the first caller outside this package and torch.

    `warnings.warn` would remember every distinct message for good, and these quote users' ids.
    """
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OWN_FRAMES):
        frame = frame.f_back
    if len(_warned) > _MAX_REMEMBERED_WARNINGS:
        _warned.clear()
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")
    warnings.warn_explicit(warning, type(warning), *place, registry=_warned)


def _some(ids: list[str]) -> str:
    return ", ".join(map(repr, ids[:10])) + ", ..." * (len(ids) > 10)


@dataclass(frozen=True, kw_only=True)
class Filters:
    """Which items an answer may hold. An item that is not available is in none.

    Args:
        exclude: Items to leave out.
        among: If given, the only items to choose from.
        categories: If given, only items that have one of these categories.
        max_per_category: The most items of any one category.
        exclude_seen: Leave out the items that are already in the session.
        exclude_history: Leave out those, and the items of the user's past.
    """

    exclude: Iterable[Id] = ()
    among: Iterable[Id] | None = None
    categories: Iterable[Id] | None = None
    max_per_category: int | None = None
    exclude_seen: bool = False
    exclude_history: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if hasattr(value, "__next__"):  # an iterator would be used up by its first reader
                object.__setattr__(self, name, list(value))
        require(
            self.categories is None or is_list(self.categories),
            "categories is a list of names, such as ['kitchen'].",
        )
        if self.max_per_category is not None:
            require_count("max_per_category", self.max_per_category)


@dataclass(frozen=True)
class Query(Filters):
    """One row of `Recommender.recommend_batch`, with `Filters` of its own.

    Args:
        user: None starts with no past. So does an unknown user, with a warning.
        items: The session so far. None is the user's open session, if they have one, and an empty
            list asks for the first item of a new session. Unknown items are skipped.
        history: More of the user's earlier sessions, oldest first, for this call alone.
        at: Answer as of the session's latest event at this time, in UTC if it has no zone.
        session: The id that the open session was observed with. A guest needs it.
        request_id: If given, the answer is stored as a slate that was shown, under this id.
        arm: The arm of an A/B test, to store with the slate.
        experiment: What identifies that test, to store with the slate.

    Examples:
        ```python
        from hgru_gym import Recommender
        from hgru_gym.recommender import Query

        query = Query("user-1", ["item-1", "item-2"], exclude_seen=True)
        [answer] = Recommender.load("runs/shop").recommend_batch([query])
        ```
    """

    user: Id | None = None
    items: Sequence[Id] | None = None
    history: Sequence[Sequence[Id]] = ()
    at: datetime | None = None
    session: Id | None = None
    request_id: str | None = None
    arm: str | None = None
    experiment: str | None = None

    def __post_init__(self) -> None:
        require(is_list(self.history), "A history is a list of sessions, such as [['A', 'B']].")
        super().__post_init__()


class Event(NamedTuple):
    """One row of `Recommender.observe_batch`: the arguments of `Recommender.observe`.

    Examples:
        ```python
        from datetime import UTC, datetime

        from hgru_gym import Recommender
        from hgru_gym.recommender import Event

        event = Event("user-1", "item-1", datetime.now(UTC), type="buy", value=2.55, id="order-7")
        Recommender.load("runs/shop").observe_batch([event])
        ```
    """

    user: Id | None
    item: Id
    time: datetime | None = None
    session: Id | None = None
    type: Id | None = None
    value: float | None = None
    id: Id | None = None


def require_count(name: str, count: Any) -> None:
    """Refuse anything but a positive integer."""
    require(
        isinstance(count, int | np.integer) and int(count) >= 1,
        f"{name} must be an integer of at least 1; it is {count!r}.",
    )


def is_list(ids: Any) -> bool:
    """Return whether `ids` is iterable, and is neither text nor a data frame."""
    return np.iterable(ids) and not isinstance(ids, str | bytes) and not hasattr(ids, "columns")


def normalize_id(value: Any, known: Container[str] = ()) -> str:
    """Return an id as the log's reader would spell it: `"12347"` for `12347.0` or `"12347 "`."""
    if not isinstance(value, str | bytes | int | float):
        if hasattr(value, "__array__"):
            value = np.asarray(value)[()]  # NumPy's and torch's scalars
        if is_list(value):
            raise InputError(f"An id is one text or number; it is {value!r:.60}.")
    if isinstance(value, float | np.floating) and float(value).is_integer():
        require(
            np.spacing(np.abs(value)) <= 1,
            f"The id {value} is a float too large to be exact: give it as text or as an integer.",
        )
        value = int(value)
    try:
        text = (value.decode() if isinstance(value, bytes) else str(value)).strip()
    except UnicodeDecodeError:
        raise InputError(f"The id {value!r:.60} is not UTF-8: give it as text.") from None
    if text in known:
        return text
    whole = re.sub(r"^(-?\d+)[.,]0$", r"\1", text)
    return whole if whole in known else text


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, or the missing value of NumPy or pandas."""
    return not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT")


def microseconds(time: datetime) -> int:
    """Return the microseconds since the epoch. A time with no zone is in UTC, as in a log."""
    if not isinstance(time, datetime) or time != time:  # pandas' NaT is a datetime
        raise InputError(f"A time must be a datetime; it is {time!r}.")
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def current_time() -> int:
    """Return the microseconds since the epoch, by this machine's clock."""
    return time_ns() // 1000


def as_datetime(time: int) -> datetime:
    """Return the UTC time of some microseconds since the epoch."""
    return _EPOCH + timedelta(microseconds=int(time))
