"""A view and then a cart of the same item is one choice."""

from dataclasses import replace

import numpy as np

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.log import offsets
from hgru_gym.data.sessions import Sessions


def merge_choices(sessions: Sessions, ledger: Ledger) -> Sessions:
    """In a run of one item, a row joins the kept row before it if its type is not both the
    previous row's and the run's first."""
    types = sessions.columns["event_types"]
    repeats = np.concatenate([[False], sessions.items[1:] == sessions.items[:-1]])
    repeats[offsets(sessions.lengths)[:-1]] = False
    rows = np.flatnonzero(repeats)
    is_other = types[rows] != types[_before_run(rows)]
    goes = is_other | (types[rows] != types[rows - 1])
    rows, is_other = rows[goes], is_other[goes]
    choices = _before_run(rows)
    columns = sessions.columns | {"event_outcomes": types.copy()}
    _give_last(columns["event_outcomes"], rows[is_other], choices[is_other])
    if "event_values" in columns:
        values = columns["event_values"] = columns["event_values"].copy()
        gives = np.isnan(values[choices]) & ~np.isnan(values[rows])
        _give_last(values, rows[gives], choices[gives])
    sessions = replace(sessions, columns=columns)
    if len(rows):
        kept = np.ones(len(types), bool)
        kept[rows] = False
        sessions = sessions.keep_events(kept)
        sessions.count("one choice for an item's types in a row", ledger)
    return sessions


def number_types_by_arrival(sessions: Sessions) -> Sessions:
    """So that a type which first comes after a cut changes no code before it."""
    types, names = sessions.columns["event_types"], sessions.type_names or []
    order = np.argsort(sessions.arrivals(types, len(names)), kind="stable")
    return replace(
        sessions,
        columns=sessions.columns | {"event_types": np.argsort(order).astype(np.int8)[types]},
        type_names=[names[code] for code in order],
    )


def _before_run(rows: np.ndarray) -> np.ndarray:
    """For ascending `rows`: the nearest row before each that is not one of them."""
    return np.maximum.accumulate(np.where(np.diff(rows, prepend=-1) > 1, rows - 1, 0))


def _give_last(column: np.ndarray, rows: np.ndarray, choices: np.ndarray) -> None:
    is_last = np.diff(choices, append=-1) != 0
    column[choices[is_last]] = column[rows[is_last]]
