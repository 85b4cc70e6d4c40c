"""What an agent does along one test session."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from torch import Tensor

from hgru_gym.data.log import Log
from hgru_gym.envs.replay.dynamics import Cursor, Replay
from hgru_gym.envs.replay.rollout import Policy, actor_policy, play
from hgru_gym.envs.replay.spans import Spans
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.evaluation.sample import Sample

DEEPEST_RANK = 499
_DECISIONS, _TOP_ITEMS = 10, 5


@dataclass(frozen=True)
class Ranking:
    top: list[str]
    target_rank: int  # DEEPEST_RANK + 1 stands for all that are worse


@dataclass(frozen=True)
class Decision:
    seen: int
    last: str
    target: str
    weights: dict[str, float]
    before: Ranking
    after: Ranking


@dataclass(frozen=True)
class Walkthrough:
    """For an agent that fell back to neutral, these are the decisions of its last checkpoint."""

    user: str
    earlier_sessions: int
    length: int
    decisions: list[Decision]


def walkthrough(sample: Sample) -> Walkthrough:
    agent, trace = sample.agent, sample.trace
    log, settings = trace.log, agent.settings.env
    session = shown_session(log, settings)
    replay = Replay(trace, np.array([session]), settings)
    decisions = _decisions(replay, actor_policy(agent.best or agent.last))
    return Walkthrough(
        log.user_ids[log.session_users[session]],
        int(log.session_numbers[session]),
        int(log.session_lengths[session]),
        list(islice(decisions, _DECISIONS)),
    )


def shown_session(log: Log, settings: EnvSettings) -> int:
    """Of the test sessions with nearest to ten decisions, the one with the median number of
    earlier sessions. The choice looks at no result."""
    spans = Spans.playable(log, "test", settings)
    sessions = spans.sessions[spans.firsts]  # which no earlier action has reached
    distances = np.abs(settings.decisions(log, sessions) - _DECISIONS)
    nearest = sessions[distances == distances.min()]
    return int(nearest[np.argsort(log.session_numbers[nearest], kind="stable")[len(nearest) // 2]])


def _decisions(replay: Replay, policy: Policy) -> Iterator[Decision]:
    label, items = replay.log.label, replay.log.session_items(replay.sessions[0])
    for cursors, actions, _ in play(replay, policy):
        cursor, actions = cursors.take(slice(_DECISIONS)), actions[:_DECISIONS].clamp(-1, 1)
        moved = replay.perturb(cursor, actions)
        before, after = (_rankings(replay, cursor, taken) for taken in (0 * actions, actions))
        for row, seen in enumerate(cursor.seen.tolist()):
            yield Decision(
                seen,
                label(items[seen - 1]) if seen else "",
                label(items[seen]),
                action_weights(replay.settings, actions[row], cursor.state[row], moved[row]),
                before=before[row],
                after=after[row],
            )


def action_weights(
    settings: EnvSettings, action: Tensor, state: Tensor, moved: Tensor
) -> dict[str, float]:
    """The action itself or, if it has a value per hidden unit, its size."""
    if settings.acting.actions:
        return dict(zip(settings.acting.actions, action.tolist(), strict=True))
    sizes = action.clamp(min=0) if settings.acting.one_sided else action.abs()
    return {
        "mean": float(sizes.mean()),
        "largest": float(sizes.max()),
        "shift": float((moved - state).norm() / state.norm().clamp(min=1e-12)),
    }


def _rankings(replay: Replay, cursor: Cursor, actions: Tensor) -> list[Ranking]:
    scores, label = replay.scores(cursor, actions), replay.log.label
    tops = scores.topk(min(_TOP_ITEMS, replay.model.n_items)).indices.tolist()
    own = scores.gather(1, replay.next_items(cursor)[:, None])
    ranks = (scores >= own).sum(1).where(own[:, 0].isfinite(), DEEPEST_RANK + 1)
    shown = ranks.clamp(max=DEEPEST_RANK + 1).tolist()
    return [Ranking([label(i) for i in top], rank) for top, rank in zip(tops, shown, strict=True)]
