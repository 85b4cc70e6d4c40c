"""What an agent does on average over many test decisions. It names no user, item or session."""

from dataclasses import dataclass

import numpy as np

from hgru_gym.evaluation.sample import Sample
from hgru_gym.evaluation.slices import bins
from hgru_gym.report.walkthrough import action_weights


@dataclass(frozen=True)
class Stretch:
    """The decisions taken after some numbers of events, which `label` gives."""

    label: str
    decisions: int
    weights: dict[str, float]
    raised: float  # the share that ranked the next item higher than the neutral policy
    lowered: float


def mean_actions(sample: Sample) -> list[Stretch]:
    """The decisions before a session's first item are a stretch of their own."""
    replay, (cursor, actions, moves) = sample.replay, sample.played
    states = zip(actions, cursor.state, replay.perturb(cursor, actions), strict=True)
    rows = [action_weights(replay.settings, *parts) for parts in states]
    weights, climbs = np.array([list(row.values()) for row in rows]), moves.numpy()
    seen = cursor.seen.numpy()
    openings, later = np.flatnonzero(seen == 0), np.flatnonzero(seen)
    stretches = {"0": openings} | {row["label"]: later[some] for row, some in bins(seen[later])}
    return [
        Stretch(
            label,
            len(chosen),
            dict(zip(rows[0], weights[chosen].mean(0).tolist(), strict=True)),
            raised=float((climbs[chosen] > 0).mean()),
            lowered=float((climbs[chosen] < 0).mean()),
        )
        for label, chosen in stretches.items()
        if len(chosen)
    ]
