"""A caller's queries, ids and times, and the warnings about unknown ids."""

import inspect
import re
import warnings
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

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


@dataclass(frozen=True)
class Query:
    """The arguments of `Recommender.recommend` that differ from row to row of a batch."""

    user: Id | None = None
    items: Sequence[Id] = ()
    history: Sequence[Sequence[Id]] = ()
    at: datetime | None = None

    def __post_init__(self) -> None:
        require(is_list(self.history), "A history is a list of sessions, such as [['A', 'B']].")
        for name in ("items", "history"):
            if isinstance(value := getattr(self, name), Iterator):
                object.__setattr__(self, name, list(value))


def is_list(ids: Any) -> bool:
    """Return whether `ids` is iterable, and is neither text nor a data frame."""
    return np.iterable(ids) and not isinstance(ids, str | bytes) and not hasattr(ids, "columns")


def normalize_id(value: Any, known: Container[str]) -> str:
    """Return an id as the log's reader would spell it.

    That is `"12347"` for `12347.0`, for `"12347 "` and, unless it is `known`, for `"12347.0"`.
    """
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
    require(
        isinstance(time, datetime) and time == time, f"A time must be a datetime; it is {time!r}."
    )
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def as_datetime(time: int) -> datetime:
    """Return the UTC time of some microseconds since the epoch."""
    return _EPOCH + timedelta(microseconds=int(time))
