"""Shows what an agent does: along one test session, and on average over many decisions."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from hgru_gym.agents.networks import Actor, Ranker
from hgru_gym.data.log import Log
from hgru_gym.envs.dynamics import Episodes
from hgru_gym.envs.observations import actor_inputs
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.rollouts import actor_policy, play
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.evaluation.sample import Sample
from hgru_gym.evaluation.slices import bins
from hgru_gym.sessions import SessionBatch

DEEPEST_RANK = 499
_DECISIONS, _TOP_ITEMS = 10, 5
_BLOCK_ROWS = 256


@dataclass(frozen=True)
class Ranking:
    """The labels of the top items, and the next item's rank."""

    top: list[str]
    target_rank: int  # DEEPEST_RANK + 1 stands for all that are worse


@dataclass(frozen=True)
class Decision:
    """One action, with the ranking before and after it."""

    seen: int
    last: str
    target: str
    weights: dict[str, float]
    before: Ranking
    after: Ranking


@dataclass(frozen=True)
class Walkthrough:
    """A session's decisions. For an agent that fell back to neutral, its last checkpoint acts."""

    user: str
    earlier_sessions: int
    length: int
    decisions: list[Decision]


def walkthrough(sample: Sample) -> Walkthrough:
    """Play the agent along one typical test session."""
    agent, trace = sample.agent, sample.trace
    log, settings = trace.log, agent.settings.env
    session = shown_session(log, settings)
    replay = Replay(trace, np.array([session]), settings)
    decisions = _decisions(replay, agent.best or agent.last)
    return Walkthrough(
        log.user_ids[log.session_users[session]],
        int(log.session_numbers[session]),
        int(log.session_lengths[session]),
        list(islice(decisions, _DECISIONS)),
    )


def shown_session(log: Log, settings: EnvSettings) -> int:
    """Return a typical test session, chosen without looking at any result.

    Among those with closest to ten decisions, it has the median number of earlier sessions.
    """
    episodes = Episodes.playable(log, "test", settings)
    sessions = episodes.sessions[episodes.firsts]  # which no earlier action has reached
    distances = np.abs(settings.decisions(log, sessions) - _DECISIONS)
    nearest = sessions[distances == distances.min()]
    return int(nearest[np.argsort(log.session_numbers[nearest], kind="stable")[len(nearest) // 2]])


def _decisions(replay: Replay, actor: Actor) -> Iterator[Decision]:
    label, items = replay.log.label, replay.log.session_items(replay.sessions[0])
    for step in play(replay, actor_policy(actor)):
        sessions, actions = step.before.take(slice(_DECISIONS)), step.action[:_DECISIONS]
        names, weights = _action_weights(replay, actor, sessions, actions)
        before, after = (_rankings(replay, sessions, taken) for taken in (0 * actions, actions))
        for row, seen in enumerate(sessions.length.tolist()):
            yield Decision(
                seen,
                label(items[seen - 1]) if seen else "",
                label(items[seen]),
                dict(zip(names, weights[row].tolist(), strict=True)),
                before=before[row],
                after=after[row],
            )


def _action_weights(
    replay: Replay, actor: Actor, sessions: SessionBatch, actions: Tensor
) -> tuple[list[str], Tensor]:
    """Return names and values [rows, names]: the actions' components, or else their sizes.

    For the ranker they are what each column adds to the score of the item that it puts first.
    """
    strategy, state = replay.strategy, sessions.state
    if isinstance(actor, Ranker):
        is_first = sessions["candidates"] == strategy.slates(sessions, actions[:, None], 1)[:, 0]
        parts = [
            actor.contributions(actor_inputs(sessions.take(rows))) @ is_first[rows, :, None].float()
            for rows in torch.arange(len(sessions)).split(_BLOCK_ROWS)
        ]
        return list(strategy.meanings), torch.cat(parts)[..., 0]
    if strategy.actions:
        return list(strategy.actions), actions
    sizes = actions.clamp(min=0) if strategy.one_sided else actions.abs()
    change = strategy.next_state(sessions, actions) - state
    shift = change.norm(dim=1) / state.norm(dim=1).clamp(min=1e-12)
    return ["mean", "largest", "shift"], torch.stack([sizes.mean(1), sizes.amax(1), shift], 1)


def _rankings(replay: Replay, sessions: SessionBatch, actions: Tensor) -> list[Ranking]:
    scores, label = replay.strategy.scores(sessions, actions), replay.log.label
    tops = scores.topk(min(_TOP_ITEMS, replay.model.n_items)).indices.tolist()
    own = scores.gather(1, sessions["targets"][:, None])
    ranks = (scores >= own).sum(1).where(own[:, 0].isfinite(), DEEPEST_RANK + 1)
    shown = ranks.clamp(max=DEEPEST_RANK + 1).tolist()
    return [Ranking(list(map(label, top)), rank) for top, rank in zip(tops, shown, strict=True)]


@dataclass(frozen=True)
class MeanAction:
    """The mean action over the decisions at some positions in a session, which `label` names."""

    label: str
    decisions: int
    weights: dict[str, float]
    raised: float  # the share that ranked the next item higher than the neutral policy did
    lowered: float


def mean_actions(sample: Sample) -> list[MeanAction]:
    """Return the mean action by position. Decisions before a first item have their own bin."""
    sessions, actions, moves = sample.played
    actor = sample.agent.best or sample.agent.last
    names, weights = _action_weights(sample.replay, actor, sessions, actions)
    seen, climbs = sessions.length.numpy(), moves.numpy()
    openings, later = np.flatnonzero(seen == 0), np.flatnonzero(seen)
    groups = {"0": openings} | {row["label"]: later[some] for row, some in bins(seen[later])}
    return [
        MeanAction(
            label,
            len(chosen),
            dict(zip(names, weights[chosen].double().mean(0).tolist(), strict=True)),
            raised=float((climbs[chosen] > 0).mean()),
            lowered=float((climbs[chosen] < 0).mean()),
        )
        for label, chosen in groups.items()
        if len(chosen)
    ]
