"""The score blend: the model's score plus weighted counts. It is the lecture's hybrid of an RNN
with counting methods, and the control that the agent has to beat."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import chunks, offsets
from hgru_gym.model.fitting import minimise
from hgru_gym.model.states import CHUNK_EVENTS, Replay
from hgru_gym.ranking import rank_scores

TERMS = (
    "score",
    "had_item",
    "log_count",
    "in_session",
    "in_session_log_count",
    "is_last",
    "log_own_transitions",
    "root_rule_weight",
)
_PIECE = 64
_STEPS, _STEP_TARGETS, _FIT_EVENTS = 300, 200, 200_000

# A session, the position of the piece's first event, and the states [events, H] after each.
Piece = tuple[int, int, Tensor]


def fit_blend(replay: Replay, sessions: np.ndarray, seed: int) -> Tensor:
    """The weight of each term, by cross-entropy on the targets of `sessions`."""
    pieces = list(_pieces(replay, replay.log.thin(sessions, _FIT_EVENTS)))
    per_step = -(-_STEP_TARGETS * len(pieces) // sum(len(states) for *_, states in pieces))
    weights = replay.model.tensor(np.eye(len(TERMS), dtype=np.float32)[0]).requires_grad_()
    rng = np.random.default_rng(seed)

    def loss() -> Tensor:
        drawn = [
            _scores(replay, pieces[i], weights) for i in rng.integers(len(pieces), size=per_step)
        ]
        losses = [torch.nn.functional.cross_entropy(*one, reduction="sum") for one in drawn]
        return torch.stack(losses).sum()

    minimise(loss, [weights], 0.1, _STEPS)
    return weights.detach()


def blend_ranks(replay: Replay, sessions: np.ndarray, weights: Tensor) -> Tensor:
    pieces = _pieces(replay, sessions)
    return torch.cat([rank_scores(*_scores(replay, piece, weights)) for piece in pieces])


def _pieces(replay: Replay, sessions: np.ndarray) -> Iterator[Piece]:
    for part in chunks(replay.log.session_lengths[sessions], CHUNK_EVENTS):
        states = replay.target_states(sessions[part])
        bounds = offsets(replay.log.session_lengths[sessions[part]] - 1)
        for session, start, stop in zip(sessions[part], bounds[:-1], bounds[1:], strict=True):
            for begin in range(start, stop, _PIECE):
                yield session, begin - start, states[begin : min(begin + _PIECE, stop)]


def _scores(replay: Replay, piece: Piece, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The blended scores [targets, items] of a piece, and its targets."""
    log, model, (session, begin, states) = replay.log, replay.model, piece
    earlier = np.arange(log.user_offsets[log.session_users[session]], session)
    past, transitions = log.items[log.events(earlier)], log.targets(earlier)
    items = log.session_items(session)
    positions = np.arange(begin, begin + len(states))
    last = items[positions]
    # Only items that the user has had get any of the counting terms.
    own, first = np.unique(np.concatenate([items[: positions[-1] + 1], past]), return_index=True)
    counts = np.bincount(np.searchsorted(own, past), minlength=len(own))[None]
    in_session = first <= positions[:, None]
    followed = np.zeros(in_session.shape)
    rows, columns = np.nonzero(log.items[transitions - 1] == last[:, None])
    np.add.at(followed, (rows, np.searchsorted(own, log.items[transitions[columns]])), 1)
    log_counts = np.log1p(counts)
    terms = (
        counts > 0,
        log_counts,
        in_session,
        in_session * log_counts,
        own == last[:, None],
        np.log1p(followed),
    )
    counted = model.tensor(np.stack(np.broadcast_arrays(*terms), 2, dtype=np.float32))
    assert model.rules is not None
    last_items = model.tensor(last).long()
    rule_weights = model.rules.after_counts[last_items] ** 1.5
    rule_weights /= 1 + rule_weights.sum(1, keepdim=True)
    scores = model.catalogue.scores(states) * weights[0]
    scores.index_add_(1, model.tensor(own), counted @ weights[1:-1])
    scores.scatter_add_(
        1, model.rules.after_items[last_items].long(), weights[-1] * rule_weights.sqrt()
    )
    return scores, model.tensor(items[positions + 1]).long()
