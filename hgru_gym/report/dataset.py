"""The statistics of the thesis's Table 1."""

from typing import Any

import numpy as np

from hgru_gym.data.log import SPLITS, Log


def dataset_statistics(log: Log) -> dict[str, Any]:
    """The `spreads` of three counts as mean, median and sd, and each of the `splits`' sizes."""
    counts = {
        "Events per item": np.bincount(log.items, minlength=log.n_items),
        "Events per session": log.session_lengths,
        "Sessions per user": np.diff(log.user_offsets),
    }
    lengths = {split: log.session_lengths[log.sessions(split)] for split in SPLITS}
    return {
        "spreads": {name: (x.mean(), np.median(x), x.std()) for name, x in counts.items()},
        "splits": {name: (len(x), x.sum(), x.sum() - len(x)) for name, x in lengths.items()},
    }
