"""What the catalogue adds: signals, suggested candidates, and the similarity of items."""

import numpy as np
from torch.nn.functional import normalize

from hgru_gym._support.compiled import compiled
from hgru_gym.data.content import ContentIndex
from hgru_gym.data.log import Log
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.sessions import SessionBatch
from hgru_gym.signals.families import LIVE, Columns, CrowdEvents
from hgru_gym.signals.kernels import LAG_DECAY, scratch

_VIEWS = {"text": "text or embedding is", "category": "category is", "attributes": "attributes are"}
_COMPARED = {
    "last": "the last item's",
    "recent": "those of one of the last five items",
    "session": "those of this session's items",
    "past": "those of the user's earlier items",
}
CATALOGUE_SIGNALS = {
    f"catalogue_{view}_{name}": f"its {subject} like {other}"
    for view, subject in _VIEWS.items()
    for name, other in _COMPARED.items()
} | {
    "catalogue_price_last": "its price is near the last item's",
    "catalogue_price_usual": "its price is near those of the user's items",
}

# Candidates are compared with *anchors*: the latest items of the session, and then of the past.
_SESSION_ANCHORS, _PAST_ANCHORS, _RECENT = 16, 64, 5
# A *profile* is a weighted sum of anchors. These are the weights [anchors, profiles]: each recent
# item alone, the session, the past, and both. Eight profiles fill one vector register.
_SESSION, _PAST, _BOTH = range(_RECENT, 8)
_PROFILES = np.zeros((_SESSION_ANCHORS + _PAST_ANCHORS, 8), np.float32)
_PROFILES[:_RECENT, :_RECENT] = np.eye(_RECENT)
_PROFILES[:_SESSION_ANCHORS, _SESSION] = 0.85 ** np.arange(_SESSION_ANCHORS)
_PROFILES[_SESSION_ANCHORS:, _PAST] = 1 / (1 + np.arange(_PAST_ANCHORS) / 16)
_PROFILES[:, _BOTH] = _PROFILES[:, _SESSION] + _PROFILES[:, _PAST] / 16
# The anchors' weights in `content_scores`.
_RECENCY = np.append(0.5 ** np.arange(_SESSION_ANCHORS), _PROFILES[_SESSION_ANCHORS:, _PAST] / 32)

_VOTERS = 4
_VOTE_WEIGHT = 0.2  # in the mixture, where the model has 1
_IDLE_SHARE = 0.25  # of a vote, for an item that nobody has taken lately
_MODEL_SHARE = 0.2  # of `item_similarities`, for an item that the catalogue describes


def anchors_of(sessions: SessionBatch) -> np.ndarray:
    """Return [rows, anchors] the latest items of each session, and then of its user's past.

    Both parts run from the newest item, and are padded with -1.
    """
    histories = sessions.source.histories
    starts, stops = histories.session_offsets[np.array(histories.past(sessions.sessions))]
    past = histories.latest_items(starts, stops, _PAST_ANCHORS)
    return np.concatenate([sessions.latest_items(_SESSION_ANCHORS), past], 1)


def catalogue_signals(log: Log, anchors: np.ndarray, items: np.ndarray) -> Columns:
    """Return those `CATALOGUE_SIGNALS` [rows, n] of `items` that the catalogue has the data for."""
    signals: Columns = {}
    cosines = {} if log.content.is_empty else _profile_cosines(log.content, anchors, items)
    for view, means in cosines.items():
        own = 2 * np.sqrt(means)  # the root spreads the small means over more levels
        values = own[0], own[:_RECENT].max(0), own[_SESSION], own[_PAST]
        signals |= zip((f"catalogue_{view}_{name}" for name in _COMPARED), values, strict=True)
    if log.item_values is not None:
        closeness = _price_closeness(log.item_values, anchors, items)
        signals["catalogue_price_last"], signals["catalogue_price_usual"] = closeness
    return signals


def _stand_ins(has_row: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `values` [rows, n], where a candidate with no row takes those of the one before it.

    Having a row must not show in the signals. A catalogue that was exported after the log lists
    the items that went on to do well, and a ranker would learn that.
    """
    places = np.maximum.accumulate(has_row * np.arange(has_row.shape[1]), 1)
    return values[np.arange(len(values))[:, None], places]


def _profile_cosines(
    content: ContentIndex, anchors: np.ndarray, items: np.ndarray
) -> dict[str, np.ndarray]:
    """Return, by view, [profiles, rows, n] the items' mean cosines with each profile's anchors."""
    items = _stand_ins(content.describes(items) | (items < 0), items)
    items, anchors = (np.where(content.describes(x), x, -1) for x in (items, anchors))
    sums = {}
    for name, view in content.views.items():
        matrix = view.indptr, view.indices, view.data
        sums[name] = _sum_cosines(*matrix, anchors, _PROFILES, items, scratch(view.shape[1], 8))
    weights = (anchors >= 0)[:, None] * _PROFILES.T
    if content.embeddings is not None:
        vectors = content.embeddings[items].swapaxes(1, 2)
        dense = (weights @ content.embeddings[anchors] @ vectors).swapaxes(0, 1)
        dense = dense.clip(0) * (items >= 0)
        sums["text"] = (sums.get("text", dense) + dense) / 2
    totals = np.maximum(weights.sum(2).T[..., None], 1e-9)
    return {name: own / totals for name, own in sums.items()}


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def _sum_cosines(
    bounds: np.ndarray,
    features: np.ndarray,
    values: np.ndarray,
    anchors: np.ndarray,
    weights: np.ndarray,
    items: np.ndarray,
    profiles: np.ndarray,
) -> np.ndarray:
    """Return [8, rows, n] the products of `items` with the profiles of each row's `anchors`.

    The first three arguments are a CSR matrix, and `profiles` is the scratch buffer.
    """
    found, sums = np.zeros((8, *items.shape), np.float32), np.empty(8, np.float32)
    for row in range(len(items)):
        for place, item in enumerate(anchors[row]):
            if item >= 0:
                for entry in range(np.uint64(bounds[item]), np.uint64(bounds[item + 1])):
                    feature, value = np.uint32(features[entry]), values[entry]
                    for profile in range(8):
                        profiles[feature, profile] += value * weights[place, profile]
        for place, item in enumerate(items[row]):
            if item >= 0:
                sums[:] = 0
                for entry in range(np.uint64(bounds[item]), np.uint64(bounds[item + 1])):
                    feature, value = np.uint32(features[entry]), values[entry]
                    for profile in range(8):
                        sums[profile] += value * profiles[feature, profile]
                for profile in range(8):
                    found[profile, row, place] = sums[profile]
        for item in anchors[row]:
            if item >= 0:
                for entry in range(np.uint64(bounds[item]), np.uint64(bounds[item + 1])):
                    for profile in range(8):
                        profiles[np.uint32(features[entry]), profile] = 0
    return found


def _price_closeness(values: np.ndarray, anchors: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return [2, rows, n] how near the items' prices are to the last one, and to the user's mean.

    It is twice the ratio of the lower price to the higher, or 0 if no anchor has a price.
    """
    both = np.concatenate([anchors, items], 1)
    prices = values.take(both, mode="clip")
    is_known = (both >= 0) & (both < len(values)) & (prices > 0)
    logs, size = np.log(np.where(is_known, prices, 1)), anchors.shape[1]
    weights = _PROFILES[:, [0, _BOTH]]
    totals = (is_known[:, :size] @ weights).T[..., None]
    means = (logs[:, :size] @ weights).T[..., None] / np.maximum(totals, 1e-9)
    own = _stand_ins(is_known[:, size:], logs[:, size:])
    return 2 * np.exp(-np.abs(own - means)) * (totals > 0) * (items >= 0)


def suggested_candidates(
    sessions: SessionBatch, anchors: np.ndarray, events: CrowdEvents
) -> tuple[np.ndarray, np.ndarray]:
    """Return the items [rows, n] that the catalogue suggests, and their votes in the mixture.

    Each of the user's latest items, in this session or before it, votes for its neighbours.
    """
    lags, lengths = np.arange(_VOTERS), (anchors[:, :_VOTERS] >= 0).sum(1)[:, None]
    places = np.where(lags < lengths, lags, lags - lengths + _SESSION_ANCHORS)
    voters = anchors[np.arange(len(anchors))[:, None], places]
    items, similarities = sessions.source.log.content.neighbours(voters)
    votes = similarities**2
    votes *= _VOTE_WEIGHT * LAG_DECAY ** lags[:, None] / (votes.sum(2, keepdims=True) + 1)
    items, highs = items.reshape(len(items), -1), events.live.keys_before(sessions.times)
    idle = events.live.item_statistics(items, highs[None])[-1]
    is_active = (idle > 0) & (idle <= LIVE.window)
    return items, votes.reshape(items.shape) * np.where(is_active, 1, np.float32(_IDLE_SHARE))


def content_scores(sessions: SessionBatch) -> np.ndarray:
    """Return [rows, n_items] each item's similarity to the user's latest items, in [0, 1].

    It orders the items that neither the model nor the agent has scored.
    """
    content = sessions.source.log.content
    scores = content.similarities(anchors_of(sessions), _RECENCY)
    return np.pad(scores, ((0, 0), (0, sessions.source.histories.n_items - content.size)))


def item_similarities(model: FrozenModel, log: Log, item: int) -> np.ndarray:
    """Return [n_items] each item's similarity to `item`, which is at most 1.

    It comes from the catalogue and from the model's embeddings, or from the one that knows `item`.
    The item itself, and those with nothing in common with it, have minus infinity.
    """
    content, scores = log.content, np.zeros(log.n_items, np.float32)
    share = _MODEL_SHARE if content.describes(np.array(item)) else 1
    scores[: content.size] = content.similarities(np.array([[item]]), np.ones(1))[0]
    if item < model.n_items:
        vectors = model.derived(unit_embeddings, log)
        scores *= 1 - share
        scores[: model.n_items] += share * (vectors @ vectors[item]).clip(0)
    scores[item] = 0
    return np.where(scores > 0, scores, -np.inf)


def unit_embeddings(model: FrozenModel, log: Log) -> np.ndarray:
    """Return the model's output embeddings, centred and of unit length."""
    embeddings = model.network.output_embeddings
    return normalize(embeddings - embeddings.mean(0), dim=1).numpy(force=True)
