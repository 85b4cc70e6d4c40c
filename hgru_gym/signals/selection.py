"""Selects the candidates: the few items that a reranking strategy can reorder."""

import numpy as np

from hgru_gym._support.compiled import compiled
from hgru_gym.signals.kernels import COLUMNS, LAG_DECAY, LATEST, count_neighbours, enter, tally

CANDIDATES = 96
FROM_MODEL = 32  # more than the cut-off of 20, so that the model's own ranking is among them
CONTENDERS = 48  # how many of the model's top items can be selected with no other evidence
EXTRA_ROWS = 5  # of the scratch buffer, after those for the families' columns
_WIDTH = len(COLUMNS)


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def select_candidates(
    indexes: tuple,
    ranges: np.ndarray,
    families: np.ndarray,
    weights: np.ndarray,
    fadings: np.ndarray,
    suggested: np.ndarray,
    suggestions: np.ndarray,
    leaders: np.ndarray,
    leader_probs: np.ndarray,
    log_totals: np.ndarray,
    states: np.ndarray,
    model: np.ndarray,
    context: np.ndarray,
    items: np.ndarray,
    buffer: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Count each row's evidence, and write the model's top items and then the mixture's to `items`.

    Args:
        indexes: Each family's `Stream.index`.
        ranges: [families, 2, rows] Where the keys that each family may read start and stop.
        families: [families, fields] The fields of each `Family`.
        weights: [families, columns] The weight in the mixture of each column's share.
        fadings: [families, ages] The weights of events in a tally.
        suggested: [rows, n] Items that the catalogue suggests.
        suggestions: [rows, n] Their votes in the mixture, or zero.
        leaders: [rows, CONTENDERS] The model's top items, padded with -1.
        leader_probs: [rows, CONTENDERS] Their probabilities.
        log_totals: [rows, 1] The log-normaliser of the model's softmax.
        states: [rows, H] The model's states.
        model: [the model's items, H + 1] Its output embeddings, and then its biases.
        context: [rows, n] The sessions' latest items, newest first and padded with -1.
        items: [rows, CANDIDATES] The result, padded with -1.
        buffer: [families * columns + EXTRA_ROWS, more than the items] A scratch buffer.

    Returns:
        For `items` and then `context`, the sums in all families' columns, the probabilities in the
        mixture and those in the model [families * columns + 2, rows, n]. Also the totals of the
        columns [families, columns, rows], where that of `LATEST` is the number of distinct items.
    """
    wanted = np.empty(items.shape[1] + context.shape[1], np.uint32)
    found = np.empty((weights.size + 2, len(items), len(wanted)), np.float32)
    totals = np.empty((*weights.shape, len(items)), np.float32)
    mixed, probs, similarity = buffer[-5], buffer[-4], buffer[-3]
    entries, listed = buffer[-2].view(np.int32), buffer[-1].view(np.int32)
    for row, own in enumerate(items):
        size = 1
        for item, prob in zip(leaders[row], leader_probs[row]):  # noqa: B905
            if item >= 0:
                entry, size = enter(item, entries, listed, size)
                mixed[entry] = probs[entry] = prob
        after_leaders = size
        for lag in range(context.shape[1] - 1, -1, -1):
            similarity[context[row, lag]] = LAG_DECAY**lag
        for family, (window, limit, scale, tally_window) in enumerate(families[:, :4]):
            index, sums = indexes[family], buffer[family * _WIDTH : (family + 1) * _WIDTH]
            high = ranges[family, 1, row]
            low = int(max(ranges[family, 0, row], high - window))
            size = count_neighbours(
                index,
                context[row],
                low,
                high,
                int(limit),
                scale,
                similarity,
                sums,
                entries,
                listed,
                size,
            )
            tallied = index[0][max(low, high - int(tally_window)) : high]
            size = tally(tallied, fadings[family], sums, entries, listed, size)
            for column in range(LATEST):
                total = np.float32(0)
                for at in range(size):
                    total += sums[column, at]
                totals[family, column, row] = total
                weight = np.float32(weights[family, column] / (total + 1))
                for at in range(size):
                    mixed[at] += weight * sums[column, at]
            distinct = 0
            for at in range(size):
                distinct += sums[LATEST, at] > 0
            totals[family, LATEST, row] = distinct
        for item, vote in zip(suggested[row], suggestions[row]):  # noqa: B905
            if vote > 0:
                entry, size = enter(item, entries, listed, size)
                mixed[entry] += vote

        top = min(after_leaders - 1, FROM_MODEL)
        others, count = mixed[top + 1 : size], len(own) - top
        # No other item is likelier than the last leader, so few need the model's probability.
        least = _reached_by(others, count) - leader_probs[row, -1]
        for at in range(after_leaders, size):
            if mixed[at] >= least and listed[at] < len(model):
                score = model[listed[at], -1]
                for axis in range(states.shape[1]):
                    score += model[listed[at], axis] * states[row, axis]
                probs[at] = np.exp(score - log_totals[row, 0])
                mixed[at] += probs[at]
        for place in range(len(own)):
            own[place] = leaders[row, place] if place < top else -1
        _write_largest(others, listed[top + 1 : size], own[top:])

        for place, item in enumerate(own):
            wanted[place] = entries[item]
        for place, item in enumerate(context[row], len(own)):
            wanted[place], similarity[item] = entries[item], 0
        for column in range(len(found)):
            for place, entry in enumerate(wanted):
                found[column, row, place] = buffer[column, entry]
            for at in range(size):
                buffer[column, at] = 0
        for item in listed[:size]:
            entries[np.uint32(item)] = 0
        listed[: size + 1] = 0
    return found, totals


@compiled(nogil=True)
def _write_largest(values: np.ndarray, items: np.ndarray, best: np.ndarray) -> None:
    """Write the `items` with the largest non-negative `values` to `best`, the largest first."""
    # A word has a value in its high bits and an inverted item below, so ties go to the lower item.
    words, bits, count = np.empty(len(values) + 1, np.int64), values.view(np.int32), 0
    least = _reached_by(values, len(best))
    for place in range(len(values)):
        words[np.uint32(count)] = np.int64(bits[place]) << 32 | np.uint32(~items[place])
        count += values[place] >= least
    # For so few words, counting the larger ones is several times faster than sorting.
    for word in words[:count]:
        rank = 0
        for other in range(count):
            rank += words[other] > word
        if rank < len(best):
            best[rank] = ~np.int32(word)


@compiled(nogil=True)
def _reached_by(values: np.ndarray, count: int) -> np.float32:
    """Return a value that `count` of these non-negative `values` reach and few others do, or 0."""
    # Such floats sort as their bits do, so this is a bisection.
    words, least = values.view(np.int32), np.int32(0)
    for bit in range(29, 18, -1):
        trial, reached = np.int32(least | 1 << bit), np.int32(0)
        for place in range(len(words)):
            reached = np.int32(reached + (words[place] >= trial))
        least = trial if reached >= count else least
    return np.int32(least).view(np.float32)
