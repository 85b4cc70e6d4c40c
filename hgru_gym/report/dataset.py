"""The statistics of the thesis's Table 1, each split's dates, and what each model learns from."""

from typing import Any

import numpy as np

from hgru_gym.data.log import SPLITS, Log
from hgru_gym.runs.methods import ENVIRONMENT, FINAL


def dataset_statistics(log: Log) -> dict[str, Any]:
    """The `spreads` of three counts as mean, median and sd, the `splits`' sizes and `dates`, and
    the sessions, items and events that each model has `learnt` from."""
    counts = {
        "Events per item": np.bincount(log.items, minlength=log.n_items),
        "Events per session": log.session_lengths,
        "Sessions per user": np.diff(log.user_offsets),
    }
    sessions = {split: log.sessions(split) for split in SPLITS}
    lengths = {split: log.session_lengths[own] for split, own in sessions.items()}
    return {
        "spreads": {name: (x.mean(), np.median(x), x.std()) for name, x in counts.items()},
        "splits": {name: (len(x), x.sum(), x.sum() - len(x)) for name, x in lengths.items()},
        "dates": {split: _dates(log.session_times[own]) for split, own in sessions.items()},
        "learnt": {ENVIRONMENT: _learnt(log, "environment"), FINAL: _learnt(log, "train")},
    }


def _dates(starts: np.ndarray) -> list[str]:
    """When the first and the last session start, to the minute."""
    if not len(starts):
        return ["\N{EN DASH}"] * 2
    bounds = (np.array([starts.min(), starts.max()]) // 60).astype("datetime64[m]")
    return [text.replace("T", " ") for text in np.datetime_as_string(bounds)]


def _learnt(log: Log, split: str) -> tuple[int, int, int]:
    learnt, sessions = log.learnt(split)
    support = learnt.support(sessions)
    return len(sessions), int(np.count_nonzero(support)), int(support.sum())
