"""The agent's decision for sessions that are under way, taken by the env's own code."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.agent.stored import StoredAgent
from hgru_gym.data.log import Log, ranges
from hgru_gym.envs.replay.dynamics import Cursor, Replay
from hgru_gym.envs.replay.rollout import actor_policy, play
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.recommender.pasts import Past, Recalled

_NO_AGENT = EnvSettings("noise")


class Decision(NamedTuple):
    replay: Replay
    cursor: Cursor
    action: Tensor

    def scores(self) -> Tensor:
        """Every item's score [rows, items] as each session's next."""
        return self.replay.scores(self.cursor, self.action)

    def best_of_few(self, k: int, banned: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The best `k` scores and their items, if the strategy's leaders hold as many that are not
        `banned` [rows, items]. That spares a second product: half of a call at 50k items."""
        leaders = self.replay.strategy.leaders(self.replay, self.cursor, self.action.clamp(-1, 1))
        if leaders is None or k > leaders[0].shape[1]:
            return None
        items, scores = (one.numpy(force=True) for one in leaders)
        rows = np.arange(len(items))[:, None]
        scores = np.where(banned[rows, items], -np.inf, scores)
        places = (-scores).argsort()[:, :k]
        best = scores[rows, places]
        return (best, items[rows, places]) if np.isfinite(best).all() else None


def decide(
    model: FrozenModel,
    agent: StoredAgent | None,
    everyone: Log,
    pasts: list[Past],
    sessions: list[np.ndarray],
    times: list[int],
    trained: list[int],
) -> Decision:
    """`trained` says how many of each user's first sessions came before the end of training."""
    settings, tensor = agent.settings.env if agent else _NO_AGENT, model.tensor
    # An empty session is given a placeholder, and answered from the state before it.
    seen = np.array([len(session) for session in sessions])
    filled = [session if len(session) else np.zeros(1, int) for session in sessions]
    trace = Recalled(model, everyone, pasts, filled, times)
    stands = np.maximum(seen, min(settings.first_step, 1))
    played, carries = trace.current, agent is not None and settings.carry
    if settings.spans_sessions:
        # As in scoring, the agent has acted in every session since its training ended.
        acts = agent is not None and agent.best is not None and carries
        since = [
            max(len(past.sessions) - n, 0) * acts for past, n in zip(pasts, trained, strict=True)
        ]
        played = ranges(played - since, np.add(since, 1))
    whole = settings.carry or settings.spans_sessions
    replay = Replay(trace, played, settings, None if whole else stands - 1)
    slots = tensor(played.searchsorted(trace.current))
    cursor = replay.with_users(replay.at(slots, tensor(stands)))
    if agent is not None and carries:  # each earlier decision changes the states after it
        for _, _, step in play(replay, actor_policy(agent)):
            last = step.cursor.take(step.terminated)
            cursor = cursor.put(torch.searchsorted(slots, last.slot), last)
        cursor = cursor._replace(seen=tensor(stands))
    if agent is None:
        action = model.zeros(len(seen), replay.action_size)
    else:
        due = settings.is_due(seen, trace.log.session_numbers[trace.current])
        action = agent(replay.actor_inputs(cursor)) * tensor(due[:, None])
    if not seen.all():
        first = replay.starts(cursor)[0]
        cursor = cursor._replace(state=cursor.state.where(tensor(seen > 0)[:, None], first))
    return Decision(replay, cursor, action)
