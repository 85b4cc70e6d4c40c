"""Each method's test ranks, as a run folder stores them."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.errors import require
from hgru_gym.evaluation.statistics import TRUNCATED, summarise
from hgru_gym.evaluation.targets import OPENING, Targets
from hgru_gym.models.ranking import CUTOFF, DEPTH
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT, MODELS, Method

# A ranks file holds an array under the first key, and perhaps under `REWARDS_KEY` and `OPENING`.
NEXT_ITEMS = "ranks"
REWARDS_KEY = "earned"


class Scores(NamedTuple):
    """How a method did on some sessions. Ranks are truncated at `DEPTH`."""

    ranks: np.ndarray  # [targets]
    opening: np.ndarray | None  # [sessions]
    lists: Mapping[str, float | None]  # the `LIST_METRICS`
    # [1 or 2, targets] The method's rewards and, if it is a policy, the neutral policy's.
    rewards: np.ndarray | None = None
    commonest: Sequence[tuple[int, float, float]] = ()  # as `Exposure.commonest` gives them

    def summary(self, log: Log, sessions: np.ndarray) -> dict[str, dict[str, Any]]:
        """Return the metrics by subset, as `results.json` has them."""
        found = summarise(self.ranks, Targets.of(log, sessions))
        found["all"] |= self.lists
        if self.opening is not None:
            found |= summarise(self.opening, Targets.openings(log, sessions))
        return found

    def save(self, run: Run, file: str, sources: Sequence[str] = (), **metadata: Any) -> None:
        """Store these scores. They count as current for as long as the weights `sources` do."""
        ranks = {NEXT_ITEMS: self.ranks, OPENING: self.opening}
        arrays = {key: x.astype(np.uint8) for key, x in ranks.items() if x is not None}
        if self.rewards is not None:
            arrays[REWARDS_KEY] = self.rewards
        digests = {name: run.digest(name) for name in sources}
        metadata |= {"lists": self.lists, "commonest": self.commonest}
        run.save(file, arrays, {"sources": digests, "depth": DEPTH, **metadata})


def added_file(name: str) -> str:
    """Return where a user's method is stored. Its name may be any text, so it is hashed."""
    return f"ranks/added-{sha256(name.encode()).hexdigest()[:16]}"


def stored_metadata(run: Run) -> dict[str, dict[str, Any]]:
    """Return the metadata of each method whose ranks are current, with the name of its `file`.

    The models and their policies come first, then the baselines, then what users `added`.
    """
    own: dict[str, Any] = {}
    added: dict[str, Any] = {}
    for name in sorted(run.names("ranks"), key=_display_order):
        if metadata := run.current_metadata(f"ranks/{name}"):
            group = added if "added" in metadata else own
            group[metadata.get("name", name)] = metadata | {"file": f"ranks/{name}"}
    # A model may have been trained since under the name of an added method.
    return own | {name + " (added)" * (name in own): added[name] for name in sorted(added)}


def _display_order(name: str) -> tuple[int, Method]:
    method = Method.parse(name)
    return (*MODELS, method.base).index(method.base), method


def stored_ranks(run: Run, key: str = NEXT_ITEMS) -> dict[str, np.ndarray]:
    """Return each current method's ranks. Those that were stored to `CUTOFF` end at `TRUNCATED`."""
    found = {}
    for name, metadata in stored_metadata(run).items():
        if (ranks := run.load(metadata["file"])[0].get(key)) is not None:
            ranks = ranks.astype(np.int64)
            found[name] = (
                ranks if "depth" in metadata else np.where(ranks > CUTOFF, TRUNCATED, ranks)
            )
    return found


def stored_rewards(run: Run, method: Method | str) -> np.ndarray | None:
    """Return the rewards that were stored with a method's ranks, if they are still current."""
    metadata = run.current_metadata(file := f"ranks/{method}")
    # A baseline's are of the function that the agent had when they were stored.
    is_current = metadata and metadata.get("reward") in (None, reward_digest(run))
    return run.load(file)[0].get(REWARDS_KEY) if is_current else None


def reward_digest(run: Run) -> str | None:
    """Return the digest of the function that the run's agent was trained for, if it was for one."""
    return run.current_metadata(f"agents/{AGENT}").get("reward")


def seed_ranks(runs: Sequence[Run], key: str = NEXT_ITEMS) -> dict[str, np.ndarray]:
    """Return each method's ranks [seeds, targets], over those of `runs` that have the method."""
    require(
        len({run.manifest["log"] for run in runs}) == 1,
        f"The runs in {runs[0].path.parent} are of different logs, so they are not seeds of one.",
    )
    found = _by_method(stored_ranks(run, key) for run in runs)
    return {method: np.stack(ranks) for method, ranks in found.items()}


def seed_metadata(runs: Sequence[Run]) -> dict[str, list[dict[str, Any]]]:
    """Return each method's metadata, from those of `runs` that have the method."""
    return _by_method(map(stored_metadata, runs))


def list_metric(metadata: Sequence[Mapping[str, Any]], metric: str) -> list[float]:
    """Return one of `LIST_METRICS` for each seed of a method, or [] unless all seeds have it."""
    values = [one.get("lists", {}).get(metric) for one in metadata]
    return [] if None in values else values


def _by_method(by_run: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for methods in by_run:
        for method, value in methods.items():
            found.setdefault(method, []).append(value)
    return found
