"""What an agent does on average over many test decisions. It names no user, item or session."""

from dataclasses import dataclass

import numpy as np

from hgru_gym.envs.replay.dynamics import Replay
from hgru_gym.envs.replay.rollout import actor_policy, play
from hgru_gym.evaluation.slices import bins
from hgru_gym.report.walkthrough import Shown, action_weights

_EVENTS = 4000


@dataclass(frozen=True)
class Stretch:
    """The decisions taken after some numbers of events, which `label` gives."""

    label: str
    decisions: int
    weights: dict[str, float]
    raised: float  # the share that ranked the next item higher than the neutral policy
    lowered: float


def mean_actions(shown: Shown) -> list[Stretch]:
    """Over evenly spread `test` sessions; of the last checkpoint if the agent is neutral."""
    _, agent, trace = shown
    log, settings = trace.log, agent.settings.env
    replay = Replay(trace, log.thin(settings.playable(log, "test"), _EVENTS), settings)
    rows, seen, moves = [], [], []
    for cursor, actions, outcome in play(replay, actor_policy(agent.best or agent.last)):
        for parts in zip(actions, cursor.state, replay.perturb(cursor, actions), strict=True):
            rows.append(action_weights(settings, *parts))
        seen += cursor.seen.tolist()
        moves += (outcome.neutral_ranks - outcome.ranks)[:, 0].tolist()
    weights, climbs = np.array([list(row.values()) for row in rows]), np.array(moves)
    return [
        Stretch(
            row["label"],
            len(chosen),
            dict(zip(rows[0], weights[chosen].mean(0).tolist(), strict=True)),
            raised=float((climbs[chosen] > 0).mean()),
            lowered=float((climbs[chosen] < 0).mean()),
        )
        for row, chosen in bins(np.array(seen))
    ]
