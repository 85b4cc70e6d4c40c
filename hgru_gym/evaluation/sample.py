"""An agent at work on an even sample of test decisions, and what its signals are worth there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym.agent.stored import StoredAgent, served
from hgru_gym.envs.replay.dynamics import Cursor, Replay
from hgru_gym.envs.replay.rollout import actor_policy, play
from hgru_gym.envs.replay.spans import Spans
from hgru_gym.evaluation.statistics import means
from hgru_gym.evaluation.targets import OPENING
from hgru_gym.model.trace import Trace
from hgru_gym.runs import Run
from hgru_gym.runs.methods import Method

_EVENTS = 4000
_BLOCK_ROWS = 256  # each is tried under an action per signal
_METRIC = "mrr@5"


@dataclass(frozen=True)
class Sample:
    """An agent, and the model that it acts on. If it is neutral, its last checkpoint plays."""

    method: Method
    agent: StoredAgent
    trace: Trace

    @cached_property
    def replay(self) -> Replay:
        log, settings = self.trace.log, self.agent.settings.env
        return Replay(self.trace, Spans.playable(log, "test", settings).thin(_EVENTS), settings)

    @cached_property
    def played(self) -> tuple[Cursor, Tensor, Tensor]:
        """Each decision, its action, and how many places its next item climbed by that."""
        policy = actor_policy(self.agent.best or self.agent.last)
        parts = [
            (cursor, actions.clamp(-1, 1), (outcome.neutral_ranks - outcome.ranks)[:, 0])
            for cursor, actions, outcome in play(self.replay, policy)
        ]
        cursors, actions, climbs = zip(*parts, strict=True)
        return Cursor.joined(cursors), torch.cat(actions), torch.cat(climbs)

    @property
    def subsets(self) -> dict[str, np.ndarray]:
        """Masks of the decisions before a next item, and of those before a session's first."""
        opens = self.played[0].seen.numpy() == 0
        return {name: mask for name, mask in (("all", ~opens), (OPENING, opens)) if mask.any()}


def samples_of(run: Run, names: Sequence[str]) -> dict[str, Sample]:
    """For those of the agents `names` that have a decision to take on `test`."""
    log, found = run.log, {}
    trace = cache(lambda model: Trace(run.load_model(model, "cpu"), log))
    for name in names:
        agent = StoredAgent.load(run, name, "cpu")
        if agent.settings.env.decisions(log, log.sessions("test")).any():
            method = served(run, name)
            found[name] = Sample(method, agent, trace(method.base))
    return found


def signal_worth(sample: Sample) -> dict[str, Any]:
    """By subset, how far MRR@5 falls when a weight of the served action, or a family's, is zero."""
    strategy = sample.replay.strategy
    names, families = list(strategy.actions), strategy.families
    if not names:
        return {}
    zeroed = [(), names, *([name] for name in names), *(one.actions for one in families.values())]
    kept = torch.tensor([[name not in some for name in names] for some in zeroed])
    cursor, actions, _ = sample.played
    actions = actions * (sample.agent.best is not None)
    ranks = torch.cat(
        [
            strategy.ranks(sample.replay, cursor.take(rows), actions[rows, None] * kept)
            for rows in torch.arange(len(actions)).split(_BLOCK_ROWS)
        ]
    ).numpy()
    worth = {}
    for subset, chosen in sample.subsets.items():
        whole, neutral, *without = (means(column)[_METRIC] or 0.0 for column in ranks[chosen].T)
        falls = [whole - one for one in without]
        worth[subset] = {
            "decisions": int(chosen.sum()),
            "served": whole,
            "neutral": neutral,
            "signals": dict(zip(names, falls[: len(names)], strict=True)),
            "families": dict(zip(families, falls[len(names) :], strict=True)),
        }
    return worth


def candidate_coverage(sample: Sample) -> dict[str, Any]:
    """By subset, how often the candidates held the target, and how often the model's alone did."""
    replay, cursor = sample.replay, sample.played[0]
    if (candidates := replay.strategy.candidates(replay, cursor)) is None:
        return {}
    items, from_model = candidates
    hits = (items == replay.next_items(cursor)[:, None]).numpy()
    return {
        subset: {
            "decisions": int(chosen.sum()),
            "size": min(items.shape[1], replay.log.n_items),
            "held": float(hits[chosen].any(1).mean()),
            "model_size": from_model,
            "model_held": float(hits[chosen, :from_model].any(1).mean()),
        }
        for subset, chosen in sample.subsets.items()
    }
