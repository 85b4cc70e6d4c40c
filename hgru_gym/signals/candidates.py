"""The short list of items that an action can reorder."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.compiled import compiled
from hgru_gym.ranking.lists import reaches
from hgru_gym.signals import scratch
from hgru_gym.signals.evidence import Evidence

CANDIDATES = 96
FROM_MODEL = 32  # more than the cut-off, so that the model's own ranks are among them
_CONTENDERS = 48  # of the model's best, those that may get in with no evidence
_LANES = 64  # at least `_CONTENDERS`
_RUN = 32  # items that are passed over together
_TRACE = np.float32(1e-30)  # marks an item as listed, though its evidence may weigh nothing


def choose(
    chances: np.ndarray, votes: Sequence[tuple[Evidence, np.ndarray]], n_items: int
) -> tuple[np.ndarray, np.ndarray]:
    """The model's best items, and then the best of a mixture of the model and the evidence.

    Args:
        chances: [rows, the model's items] The model's probabilities.
        votes: Each evidence, with the weights [rows, columns] that turn it into probabilities.
        n_items: The log's.

    Returns:
        The items [rows, CANDIDATES], with -1 if there are too few, and their mixed probabilities.
    """
    parts = (tuple(evidence[part] for evidence, _ in votes) for part in range(3))
    weights = tuple(weights for _, weights in votes)
    leaders = _largest(_pack_likely(chances), min(chances.shape[1], _CONTENDERS))[0]
    packed, own = _pack_mixture(chances, leaders, *parts, weights, scratch.zeros(n_items)[1])
    items, mixed = _largest(packed, CANDIDATES - own.shape[1])
    return np.concatenate([leaders[:, :FROM_MODEL], items], 1), np.concatenate([own, mixed], 1)


def likeliest(chances: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Up to `FROM_MODEL` items [rows, count], and their chances. On the CPU this takes half the
    time of `topk`, which is an eighth of a simulated step."""
    if not chances.is_cpu:
        return chances.topk(count)[::-1]  # type: ignore[return-value]
    items, values = _largest(_pack_likely(chances.numpy()), count)
    return torch.from_numpy(items), torch.from_numpy(values)


def _largest(packed: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The items and the values [rows, count] of each row's largest words, largest first.

    A word holds a value's bits above its item's, so that NumPy's fast selection of plain numbers
    does the work. The item's are inverted: ties go to the lower item, and a word of 0 is item -1.
    """
    packed.partition(-count, axis=1)
    words = np.sort(packed[:, -count:], axis=1)[:, ::-1]
    return ~words.astype(np.int32), (words >> 32).astype(np.int32).view(np.float32)


@compiled(nogil=True, inline="always")
def _word(value: float, item: int) -> np.int64:
    return np.int64(np.float32(value).view(np.int32)) << 32 | (~np.int64(item) & 0xFFFFFFFF)


@compiled(nogil=True, fastmath=True)
def _pack_likely(chances: np.ndarray) -> np.ndarray:
    """Words for few enough items of each row, among which are its `_CONTENDERS` likeliest."""
    rows, known = chances.shape
    words, counts = (
        np.empty((rows, max(known, _CONTENDERS) + 1), np.int64),
        np.zeros(rows, np.int64),
    )
    peaks = np.empty(_LANES, np.float32)
    for row in range(rows):
        own, peaks[:] = chances[row], 0
        for start in range(0, known - _LANES + 1, _LANES):
            run = own[start : start + _LANES]
            for lane in range(_LANES):
                peaks[lane] = max(peaks[lane], run[lane])
        # Each lane holds an item that is at least this likely.
        least = peaks.min()
        count = 0
        for start in range(0, known, _RUN):
            run = own[start : start + _RUN]
            if reaches(run, least):
                for index in range(len(run)):
                    words[row, np.uint64(count)] = _word(run[index], start + index)
                    count += run[index] >= least
        counts[row] = count
    return _padded(words, counts, _CONTENDERS)


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def _pack_mixture(
    chances: np.ndarray,
    leaders: np.ndarray,
    offsets: tuple,
    items: tuple,
    values: tuple,
    weights: tuple,
    sums: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Words for the other leaders and all items with evidence, and the mixed chances of the
    model's best."""
    rows, known = chances.shape
    top, room = min(known, FROM_MODEL), CANDIDATES + _CONTENDERS
    for source in range(len(offsets)):
        room += np.diff(offsets[source]).max()
    words, counts = np.empty((rows, room), np.int64), np.zeros(rows, np.int64)
    own = np.empty((rows, top), np.float32)
    listed = np.empty(room, np.uint32)
    for row in range(rows):
        count = leaders.shape[1]
        for place in range(count):
            listed[place], sums[leaders[row, place]] = leaders[row, place], _TRACE
        for source in range(len(offsets)):
            start, stop = offsets[source][row], offsets[source][row + 1]
            own_items, own_values = items[source][start:stop], values[source][start:stop]
            own_weights = weights[source][row]
            for entry in range(len(own_items)):
                item, vote = np.uint32(own_items[entry]), _TRACE
                for column in range(0, len(own_weights), 3):  # in threes, so that it is unrolled
                    for step in range(3):
                        at = np.uint32(column + step)
                        vote += own_values[entry, at] * own_weights[at]
                listed[np.uint64(count)] = item
                count += sums[item] == 0
                sums[item] += vote
        for place in range(count):
            item = listed[place]
            mixed = sums[item] + (chances[row, item] if item < known else np.float32(0))
            sums[item] = 0
            if place < top:
                own[row, place] = mixed
            else:
                words[row, np.uint64(place - top)] = _word(mixed, item)
        counts[row] = count - top
    return _padded(words, counts, CANDIDATES), own


@compiled(nogil=True)
def _padded(words: np.ndarray, counts: np.ndarray, least: int) -> np.ndarray:
    width = max(counts.max(), least)
    for row in range(len(words)):
        words[row, counts[row] : width] = 0
    return words[:, :width]
