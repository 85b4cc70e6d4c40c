"""Each method's test ranks, in the run folder."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.errors import require
from hgru_gym.evaluation.statistics import TRUNCATED, summarise
from hgru_gym.evaluation.targets import OPENING, Targets
from hgru_gym.ranking import CUTOFF, DEPTH
from hgru_gym.runs import Run
from hgru_gym.runs.methods import MODELS, Method

NEXT_ITEMS = "ranks"  # a ranks file holds this key, and perhaps `OPENING` and `EARNED`
EARNED = "earned"


class Scores(NamedTuple):
    """What a method did on some sessions. Ranks are told to `DEPTH`."""

    ranks: np.ndarray  # [targets]
    opening: np.ndarray | None  # [sessions]
    lists: Mapping[str, float | None]  # the `LIST_METRICS`
    earned: np.ndarray | None = None  # [2, targets] under a policy, and under the neutral one

    def summary(self, log: Log, sessions: np.ndarray) -> dict[str, dict[str, Any]]:
        """The metrics by subset, as `results.json` has them."""
        found = summarise(self.ranks, Targets.of(log, sessions))
        found["all"] |= self.lists
        if self.opening is not None:
            found |= summarise(self.opening, Targets.openings(log, sessions))
        return found

    def save(self, run: Run, file: str, sources: Sequence[str] = (), **facts: Any) -> None:
        """`sources` are the stored weights that they came from."""
        told = {NEXT_ITEMS: self.ranks, OPENING: self.opening}
        arrays = {key: x.astype(np.uint8) for key, x in told.items() if x is not None}
        arrays |= {} if self.earned is None else {EARNED: self.earned}
        own = {"sources": {name: run.digest(name) for name in sources}, "chosen": None}
        run.save(file, arrays, own | {"depth": DEPTH, "lists": dict(self.lists), **facts})


def added_file(name: str) -> str:
    """Where a user's method is stored. Its name is any text, so it is no part of a path."""
    return f"ranks/added-{sha256(name.encode()).hexdigest()[:16]}"


def stored_facts(run: Run) -> dict[str, dict[str, Any]]:
    """Those of each current method, with its `file`: the models with their policies, then the
    baselines, and then the methods that users `added`."""
    files = {name: run.current_facts(f"ranks/{name}") for name in run.names("ranks")}
    files = {name: facts | {"file": f"ranks/{name}"} for name, facts in files.items() if facts}
    methods = [Method.parse(name) for name, facts in files.items() if "added" not in facts]
    methods.sort(key=lambda method: ((*MODELS, method.base).index(method.base), method))
    own = {str(method): files[str(method)] for method in methods}
    added = {facts["name"]: facts for facts in files.values() if "added" in facts}
    # A model may have been trained under the same name since.
    return own | {name + " (added)" * (name in own): added[name] for name in sorted(added)}


def stored_ranks(run: Run, key: str = NEXT_ITEMS) -> dict[str, np.ndarray]:
    """Every current method's ranks. Those that an earlier release stored end at `TRUNCATED`."""
    found = {}
    for name, facts in stored_facts(run).items():
        if (ranks := run.load(facts["file"])[0].get(key)) is not None:
            ranks = ranks.astype(np.int64)
            found[name] = ranks if "depth" in facts else np.where(ranks > CUTOFF, TRUNCATED, ranks)
    return found


def by_seed(found: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """From what each run has by method, what each method has in the runs that hold it."""
    methods = dict.fromkeys(method for one in found for method in one)
    return {method: [one[method] for one in found if method in one] for method in methods}


def seed_ranks(runs: Sequence[Run], key: str = NEXT_ITEMS) -> dict[str, np.ndarray]:
    """Each method's ranks [seeds, targets], over those of `runs`, all of one log, that have it."""
    require(
        len({run.manifest["log"] for run in runs}) == 1,
        f"The runs in {runs[0].path.parent} are of different logs, so they are not seeds of one.",
    )
    found = by_seed([stored_ranks(run, key) for run in runs])
    return {method: np.stack(ranks) for method, ranks in found.items()}
