"""The score blend: the model's score plus weighted counts. It is the lecture's hybrid of an RNN
with counting methods, and the control that the agent has to beat."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import chunks, offsets
from hgru_gym.model.fitting import minimise
from hgru_gym.model.trace import CHUNK_EVENTS, Trace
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
_SPAN = 64
_STEPS, _STEP_TARGETS, _FIT_EVENTS = 300, 200, 200_000

# A session, the position of the span's first event, and the states [events, H] after each.
Span = tuple[int, int, Tensor]


def fit_blend(trace: Trace, sessions: np.ndarray, seed: int) -> Tensor:
    """The weight of each term, by cross-entropy on the targets of `sessions`."""
    spans = list(_spans(trace, trace.log.thin(sessions, _FIT_EVENTS)))
    per_step = -(-_STEP_TARGETS * len(spans) // sum(len(states) for *_, states in spans))
    weights = trace.model.tensor(np.eye(len(TERMS), dtype=np.float32)[0]).requires_grad_()
    rng = np.random.default_rng(seed)

    def loss() -> Tensor:
        drawn = [_scores(trace, spans[i], weights) for i in rng.integers(len(spans), size=per_step)]
        losses = [torch.nn.functional.cross_entropy(*one, reduction="sum") for one in drawn]
        return torch.stack(losses).sum()

    minimise(loss, [weights], 0.1, _STEPS)
    return weights.detach()


def blend_ranks(trace: Trace, sessions: np.ndarray, weights: Tensor) -> Tensor:
    spans = _spans(trace, sessions)
    return torch.cat([rank_scores(*_scores(trace, span, weights)) for span in spans])


def _spans(trace: Trace, sessions: np.ndarray) -> Iterator[Span]:
    for part in chunks(trace.log.session_lengths[sessions], CHUNK_EVENTS):
        states = trace.target_states(sessions[part])
        bounds = offsets(trace.log.session_lengths[sessions[part]] - 1)
        for session, start, stop in zip(sessions[part], bounds[:-1], bounds[1:], strict=True):
            for begin in range(start, stop, _SPAN):
                yield session, begin - start, states[begin : min(begin + _SPAN, stop)]


def _scores(trace: Trace, span: Span, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The blended scores [targets, items] of a span, and its targets."""
    log, model, (session, begin, states) = trace.log, trace.model, span
    earlier = np.arange(*np.ravel(log.past(np.array(session))))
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
    last_items = model.tensor(last.clip(max=model.n_items - 1)).long()
    rule_weights = model.rules.after_counts[last_items] ** 1.5
    rule_weights *= model.tensor(last < model.n_items)[:, None]
    rule_weights /= 1 + rule_weights.sum(1, keepdim=True)
    scores = model.catalogue.scores(states)
    unknown = scores.amin(1, True).expand(-1, log.n_items - model.n_items) - 1
    scores = torch.cat([scores, unknown], 1) * weights[0]
    scores.index_add_(1, model.tensor(own), counted @ weights[1:-1])
    scores.scatter_add_(
        1, model.rules.after_items[last_items].long(), weights[-1] * rule_weights.sqrt()
    )
    return scores, model.tensor(items[positions + 1]).long()
