"""Selects the candidates: the few items that a reranking strategy can reorder."""

from collections.abc import Sequence

import numpy as np

from hgru_gym._support.compiled import compiled
from hgru_gym.models.top_k import reaches
from hgru_gym.signals.kernels import scratch
from hgru_gym.signals.stream import Evidence

CANDIDATES = 96
FROM_MODEL = 32  # more than the cut-off of 20, so that the model's own ranking is among them
_CONTENDERS = 48  # how many of the model's top items can be selected with no other evidence
_LANES = 64  # at least `_CONTENDERS`
_RUN = 32  # how many items are tested against the threshold at once
_TINY = np.float32(1e-30)  # marks an item as listed, even if its evidence has no weight


def select_candidates(
    probs: np.ndarray, votes: Sequence[tuple[Evidence, np.ndarray]], n_items: int
) -> tuple[np.ndarray, np.ndarray]:
    """Select the model's top items, and then the top of a mixture of the model and evidence.

    Args:
        probs: [rows, the model's items] The model's probabilities.
        votes: Each source of evidence, with weights [rows, columns] that make it a probability.
        n_items: The size of the log's catalogue.

    Returns:
        The items [rows, CANDIDATES], with -1 if there are too few, and their mixed probabilities.
    """
    parts = (tuple(evidence[part] for evidence, _ in votes) for part in range(3))
    weights = tuple(weights for _, weights in votes)
    leaders = _largest(_pack_likely(probs), min(probs.shape[1], _CONTENDERS))[0]
    packed, own = _pack_mixture(probs, leaders, *parts, weights, scratch(n_items)[1])
    items, mixed = _largest(packed, CANDIDATES - own.shape[1])
    return np.concatenate([leaders[:, :FROM_MODEL], items], 1), np.concatenate([own, mixed], 1)


def _largest(packed: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the items and the values [rows, count] of each row's largest words, largest first.

    A word is an int64 with a value in its high bits and an item in its low bits, so that NumPy's
    fast partition of plain numbers does the work. The item's bits are inverted: ties then go to
    the lower item, and a word of 0 is item -1.
    """
    packed.partition(-count, axis=1)
    words = np.sort(packed[:, -count:], axis=1)[:, ::-1]
    return ~words.astype(np.int32), (words >> 32).astype(np.int32).view(np.float32)


@compiled(nogil=True, inline="always")
def _word(value: float, item: int) -> np.int64:
    return np.int64(np.float32(value).view(np.int32)) << 32 | (~np.int64(item) & 0xFFFFFFFF)


@compiled(nogil=True, fastmath=True)
def _pack_likely(probs: np.ndarray) -> np.ndarray:
    """Return words for a few items of each row, which include its `_CONTENDERS` most probable."""
    rows, known = probs.shape
    words, counts = (
        np.empty((rows, max(known, _CONTENDERS) + 1), np.int64),
        np.zeros(rows, np.int64),
    )
    peaks = np.empty(_LANES, np.float32)
    for row in range(rows):
        own, peaks[:] = probs[row], 0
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
    probs: np.ndarray,
    leaders: np.ndarray,
    offsets: tuple,
    items: tuple,
    values: tuple,
    weights: tuple,
    sums: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Mix the model's probabilities with the evidence.

    Returns words for all contenders but the model's top items, and those items' mixed
    probabilities.
    """
    rows, known = probs.shape
    top, room = min(known, FROM_MODEL), CANDIDATES + _CONTENDERS
    for source in range(len(offsets)):
        room += np.diff(offsets[source]).max()
    words, counts = np.empty((rows, room), np.int64), np.zeros(rows, np.int64)
    own = np.empty((rows, top), np.float32)
    listed = np.empty(room, np.uint32)
    for row in range(rows):
        count = leaders.shape[1]
        for place in range(count):
            listed[place], sums[leaders[row, place]] = leaders[row, place], _TINY
        for source in range(len(offsets)):
            start, stop = offsets[source][row], offsets[source][row + 1]
            own_items, own_values = items[source][start:stop], values[source][start:stop]
            own_weights = weights[source][row]
            for entry in range(len(own_items)):
                item, vote = np.uint32(own_items[entry]), _TINY
                for column in range(0, len(own_weights), 3):  # in threes, so that it is unrolled
                    for step in range(3):
                        at = np.uint32(column + step)
                        vote += own_values[entry, at] * own_weights[at]
                listed[np.uint64(count)] = item
                count += sums[item] == 0
                sums[item] += vote
        for place in range(count):
            item = listed[place]
            mixed = sums[item] + (probs[row, item] if item < known else np.float32(0))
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
