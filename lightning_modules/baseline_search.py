"""Tunes each baseline on `valid`, and stores its ranks on `test`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import numpy as np

from hgru_gym.baselines.base import Baseline
from hgru_gym.baselines.history import History
from hgru_gym.baselines.registry import CONTENT_METHODS, DEFAULT_METHODS, METHODS
from hgru_gym.data.log import NO_TIMES, Log
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.errors import require_choice
from hgru_gym.evaluation.exposure import Exposure
from hgru_gym.evaluation.rewards import target_rewards
from hgru_gym.evaluation.scoring import Scorer
from hgru_gym.evaluation.stored import Scores, reward_digest
from hgru_gym.models.ranking import DEPTH

CHEAP = tuple(DEFAULT_METHODS)
TUNED = tuple(name for name in METHODS if name not in DEFAULT_METHODS | CONTENT_METHODS)
_VALID_TARGETS = 16_000
_CHEAP_VALID_TARGETS = 3000  # every run pays for these searches
_PASSES = 2
_TUNING_CUTOFF = 5
# Stored with a baseline's ranks. Ranks of another revision are computed again.
_REVISION = 2

Settings = dict[str, Any]


def run_baseline(name: str, log: Log, seed: int) -> tuple[np.ndarray, Settings]:
    """Tune the baseline `name`, and return the ranks of the test targets and its settings."""
    require_choice("baseline", name, METHODS)
    settings = search(name, log, seed)
    baseline = fitter(name, log, log.sessions("train"))(settings)
    return baseline.rank(log.targets(log.sessions("test"))), settings


def score_baselines(
    scorer: Scorer, names: Iterable[str], seed: int, env: EnvSettings | None = None
) -> None:
    """Store the test ranks of `names`, and renew those that an earlier release stored.

    If the run has a catalogue, the content baselines are added. If the reward in the agent's `env`
    is a user's function, what each baseline earns of it is stored too.
    """
    run = scorer.run
    log = run.log
    test = run.test_sessions
    targets = log.targets(test)
    wanted: dict[str, Any] = {"revision": _REVISION}
    env = env if env and env.has_own_reward else None
    if env:
        wanted["reward"] = reward_digest(run)
    stored = (name for name in run.names("ranks") if name in METHODS)
    due = []
    for name in dict.fromkeys(
        [*names, *(() if log.content.is_empty else CONTENT_METHODS), *stored]
    ):
        if log.event_times is None and METHODS[name].start.needs_times:
            scorer.say(f"Leaving out {name}. {NO_TIMES}")
        elif not run.current_metadata(f"ranks/{name}").items() >= wanted.items():
            due.append(name)
    if not due:
        return
    # All are tuned first, so that the two histories of a large log are not held at once.
    scorer.say("Tuning the baselines on valid")
    history = _tuning_history(log)
    chosen = {name: search(name, log, seed, history) for name in due}
    del history
    history = History(log, log.sessions("train"))
    for name, settings in chosen.items():
        scorer.say(f"Scoring {name}")
        baseline = _configure(name, history, settings)
        exposure = Exposure(log, history.sessions)
        ranks = baseline.rank(targets, DEPTH, exposure.add)
        opening = baseline.rank(log.session_offsets[test], DEPTH)
        rewards = None
        if env:
            rewards = target_rewards(env, log, targets, ranks, partial(baseline.top, targets))[None]
        scores = Scores(ranks, opening, exposure.figures(), rewards)
        scores.save(run, f"ranks/{name}", chosen=settings, **wanted)


def fitter(name: str, log: Log, sessions: np.ndarray) -> Callable[[Settings], Baseline]:
    """Return a function from settings to the baseline `name`, trained on `sessions`."""
    return partial(_configure, name, History(log, sessions))


def _configure(name: str, history: History, settings: Settings) -> Baseline:
    """Return the baseline `name` with those of `settings` that it has."""
    start = METHODS[name].start
    own = {key: settings[key] for key in asdict(start) if key in settings}
    return Baseline(replace(start, **own), history)


def search(name: str, log: Log, seed: int, history: History | None = None) -> Settings:
    """Return the settings with the best Recall@5 + MRR@5 on a sample of `valid`.

    The baseline is trained on the `environment` sessions, and reads no test session. Searches
    can share that `history`.
    """
    history = history or _tuning_history(log)
    log = history.log
    targets = log.targets(log.sessions("valid"))
    size = _VALID_TARGETS if name in TUNED else _CHEAP_VALID_TARGETS
    targets = np.random.default_rng(seed).permutation(targets)[:size]

    def quality(settings: Settings) -> float:
        ranks = _configure(name, history, settings).rank(targets, _TUNING_CUTOFF)
        return np.sum((ranks <= _TUNING_CUTOFF) * (1 + 1 / ranks))

    start = _configure(name, history, {"seed": seed}).algorithm
    return climb(quality, asdict(start), METHODS[name].values)


def _tuning_history(log: Log) -> History:
    # With snapshots this far apart, a trial fits one or two.
    return History(log.without_test, log.without_test.sessions("environment"), growth=1.15)


def climb(
    quality: Callable[[Settings], float], start: Settings, space: Mapping[str, Sequence[Any]]
) -> Settings:
    """Search by coordinates: move one setting along its values for as long as `quality` rises."""
    cached_quality = cache(lambda **settings: quality(settings))
    best = start
    for key in list(space) * _PASSES:
        values = space[key]
        here = values.index(best[key])
        for direction in (values[:here][::-1], values[here + 1 :]):
            for value in direction:
                trial = best | {key: value}
                if cached_quality(**trial) <= cached_quality(**best):
                    break
                best = trial
            if best[key] != values[here]:
                break
    return best
