"""What a log says of its items and events, for rewards to read."""

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.errors import InputError, require

NO_VALUES = (
    "This log has no values: name their column, as in --data.value_column price, or give a "
    "catalogue that has them with --items."
)
NO_TYPES = "This log has no event types: name their column with --data.event_column."


def usual_values(log: Log, split: str) -> np.ndarray:
    """[items] The catalogue's value, or else the mean in the sessions of `split`, or NaN."""
    values = np.full(log.n_items, np.nan, np.float32)
    if log.event_values is not None:
        events = log.events(log.sessions(split))
        events = events[~np.isnan(log.event_values[events])]
        counts = np.bincount(log.items[events], minlength=log.n_items)
        sums = np.bincount(log.items[events], log.event_values[events], log.n_items)
        values[counts > 0] = sums[counts > 0] / counts[counts > 0]
    if log.item_values is not None:
        listed = np.flatnonzero(~np.isnan(log.item_values))
        values[listed] = log.item_values[listed]
    return values


def item_values(log: Log) -> np.ndarray:
    require(log.has_values, NO_VALUES)
    return np.nan_to_num(usual_values(log, "train"))


def event_values(log: Log) -> np.ndarray:
    if log.event_values is None:
        return item_values(log)[log.items]
    return np.nan_to_num(log.event_values)


def item_novelty(log: Log) -> np.ndarray:
    counts = log.support(log.sessions("environment"))
    return (1 - np.log1p(counts) / np.log1p(max(counts.sum(), 1))).astype(np.float32)


def event_types(log: Log) -> np.ndarray:
    if log.event_outcomes is None:
        raise InputError(NO_TYPES)
    return log.event_outcomes


def usual_type(log: Log) -> np.ndarray:
    return np.array([np.bincount(event_types(log)).argmax()])
