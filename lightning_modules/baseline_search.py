"""The baselines by name, and the search that chooses their settings on `valid`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from hgru_gym.baselines.base import Baseline, as_fitted
from hgru_gym.baselines.factorisation import Factorisation, FactorisationSettings
from hgru_gym.baselines.history import LONGEST_CONTEXT, Context
from hgru_gym.baselines.live import LiveRules, Trending
from hgru_gym.baselines.markov import (
    ClusteredMarkov,
    ClusterSettings,
    MarkovMixture,
    MarkovSettings,
    SimilaritySettings,
    StateClusters,
)
from hgru_gym.baselines.neighbours.item_knn import CosineSettings, ItemKNN, cosine_weights
from hgru_gym.baselines.neighbours.session_knn import NeighbourSettings, SessionKNN
from hgru_gym.baselines.neighbours.slim import SlimSettings, slim_weights
from hgru_gym.baselines.reminders import Reminded, ReminderSettings
from hgru_gym.baselines.sequential_rules import (
    BoostedRules,
    BoostSettings,
    RuleSettings,
    SequentialRules,
)
from hgru_gym.baselines.simple import Popularity, RecentItems
from hgru_gym.data.log import NO_TIMES, Log
from hgru_gym.errors import require_choice
from hgru_gym.evaluation.scoring import Scorer

_VALID_TARGETS = 6000
_PASSES = 2
_JUDGED_AT = 5

Choices = dict[str, Any]


@dataclass(frozen=True)
class Layer:
    """One step of building a baseline: `build(log, source, settings)`.

    The first layer's source is the sessions to fit, and a later one's is the result before it.
    `space` lists, in order, the values to try for some fields of `settings`.
    """

    build: Callable[..., Any]
    settings: Any = None
    space: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    needs_times: bool = False  # it reads `Log.times`, which a run of format 1 lacks

    def configured(self, choices: Mapping[str, Any]) -> Any:
        if self.settings is None:
            return None
        names = {setting.name for setting in fields(self.settings)} & choices.keys()
        return replace(self.settings, **{name: choices[name] for name in names})


_REPEATS = {"repeats": (0.0, 0.3, 1.0)}
_DAMPED = Layer(Reminded, ReminderSettings(), _REPEATS)
_REMINDED = Layer(
    Reminded,
    ReminderSettings(reminders=0.1),
    _REPEATS | {"reminders": (0.0, 0.03, 0.1, 0.3, 1.0), "reminded_sessions": (2, 8, 32)},
)
_ITEM_KNN = Layer(
    ItemKNN,
    Context(window=4, decay=0.6),
    {"decay": (0.15, 0.3, 0.6, 0.8, 1.0), "window": (1, 4, 16, LONGEST_CONTEXT)},
)
_NEIGHBOURS = {"neighbours": (50, 100, 200, 500), "sample": (250, 1000, 4000)}
_VSTAN = NeighbourSettings(
    position_scale=2.0, anchor_scale=2.0, distance_scale=4.0, days_scale=100.0, idf=1.0
)
_VSTAN_SPACE = {
    "position_scale": (0.5, 1.0, 2.0, 4.0, 8.0),
    "distance_scale": (1.0, 2.0, 4.0, 8.0, 16.0, None),
    "anchor_scale": (0.2, 0.7, 2.0, 6.0, None),
    "days_scale": (0.1, 0.4, 1.5, 6.0, 25.0, 100.0, 400.0, None),
    "idf": (0.0, 1.0, 5.0),
} | _NEIGHBOURS

METHODS: dict[str, tuple[Layer, ...]] = {
    "popularity": (Layer(lambda log, sessions, _: Popularity(log, sessions)),),
    "recent": (Layer(lambda log, *_: RecentItems(log)),),
    "markov": (Layer(SequentialRules, RuleSettings(steps=1)),),
    "rules": (Layer(SequentialRules, RuleSettings()),),
    "trending": (Layer(lambda log, *_: Trending(log), needs_times=True),),
    "rules-live": (Layer(lambda log, *_: LiveRules(log), needs_times=True),),
    "rules-boosted": (
        Layer(
            SequentialRules,
            RuleSettings(falloff=1.0, successors=500),
            {"falloff": (0.5, 1.0, 1.5, 2.0, 3.0), "steps": (2, 5, 10, 20)},
        ),
        Layer(BoostedRules, BoostSettings(), {"boost": (0.0, 0.5, 1.5, 4.0, 10.0, 25.0)}),
        _REMINDED,
    ),
    "markov-mixture": (
        Layer(
            MarkovMixture,
            MarkovSettings(),
            {
                "skips": (0, 1, 4, 8),
                "order_weight": (0.25, 0.5, 1.0, 2.0, 4.0),
                "smoothing": (0.0, 2.0, 8.0, 32.0),
                "order": (1, 2, 3, 4),
            },
        ),
        _DAMPED,
    ),
    "markov-clustered": (
        Layer(
            StateClusters,
            ClusterSettings(),
            {"skips": (0, 1, 4, 8), "smoothing": (0.0, 2.0, 8.0, 32.0), "order": (2, 3, 5)},
        ),
        Layer(
            ClusteredMarkov,
            SimilaritySettings(),
            {"decay": (0.1, 0.2, 0.4, 0.6, 0.8), "own_weight": (0.0, 0.3, 1.0, 3.0)},
        ),
        _DAMPED,
    ),
    "session-knn": (
        Layer(
            SessionKNN,
            NeighbourSettings(neighbours=100, window=4),
            {"window": (1, 2, 4, 16, 64)} | _NEIGHBOURS,
        ),
        _DAMPED,
    ),
    "vstan": (Layer(SessionKNN, _VSTAN, _VSTAN_SPACE), _DAMPED),
    "vstan-boosted": (
        Layer(
            SessionKNN,
            replace(_VSTAN, boost=4.0),
            _VSTAN_SPACE | {"boost": (0.0, 1.5, 4.0, 8.0, 20.0), "extend": (0, 3, 10)},
        ),
        _REMINDED,
    ),
    "item-knn": (
        Layer(
            cosine_weights,
            CosineSettings(),
            {"shrinkage": (0.0, 20.0, 100.0, 500.0), "neighbours": (20, 100, 300)},
        ),
        _ITEM_KNN,
        _DAMPED,
    ),
    "slim": (
        Layer(
            slim_weights,
            SlimSettings(),
            {"l2": (5.0, 25.0, 100.0, 500.0, 2500.0), "l1": (0.1, 1.0, 4.0)},
        ),
        _ITEM_KNN,
        _DAMPED,
    ),
    "mf": (
        Layer(
            Factorisation,
            FactorisationSettings(),
            {"decay": (0.1, 0.3, 0.6, 0.85), "learning_rate": (0.05, 0.1, 0.2, 0.4)},
        ),
    ),
}
CHEAP: tuple[str, ...] = ("popularity", "recent", "markov", "rules", "trending", "rules-live")
TUNED: tuple[str, ...] = tuple(name for name in METHODS if name not in CHEAP)


def run_baseline(name: str, log: Log, seed: int) -> tuple[np.ndarray, Choices]:
    """The ranks of the test targets after a fit on `train`, and the settings used."""
    require_choice("baseline", name, METHODS)
    used = _settings(name, log, seed)
    return _fit_on_train(name, log, used).rank(log.targets(log.sessions("test"))), used


def score_baselines(scorer: Scorer, names: Iterable[str], seed: int) -> None:
    """Store the ranks of `names`, and complete those of any other baseline that the run holds."""
    log = scorer.run.log
    unfinished = (name for name in scorer.outdated() if name in METHODS)
    for name in dict.fromkeys([*names, *unfinished]):
        if log.event_times is None and any(layer.needs_times for layer in METHODS[name]):
            scorer.say(f"Leaving out {name}. {NO_TIMES}")
            continue
        scorer.baseline(
            name, partial(_settings, name, log, seed), partial(_fit_on_train, name, log)
        )


def _settings(name: str, log: Log, seed: int) -> Choices:
    choices = search(name, log, seed) | {"seed": seed}
    used: Choices = {}
    for layer in METHODS[name]:
        if layer.settings is not None:
            used |= asdict(layer.configured(choices))
    return used


def _fit_on_train(name: str, log: Log, choices: Mapping[str, Any]) -> Baseline:
    return fitter(name, log, log.sessions("train"))(dict(choices))


def fitter(name: str, log: Log, sessions: np.ndarray) -> Callable[[Choices], Baseline]:
    """A function that fits `name` on `sessions`, with some of its default settings replaced."""
    log = as_fitted(log, sessions)
    first, *later = METHODS[name]

    # The first layer is the dear one, and many trials change only the later ones.
    @lru_cache(maxsize=2)
    def fit_first(settings: Any) -> Any:
        return first.build(log, sessions, settings)

    def fit(choices: Choices) -> Baseline:
        result = fit_first(first.configured(choices))
        for layer in later:
            result = layer.build(log, result, layer.configured(choices))
        return result

    return fit


def search(name: str, log: Log, seed: int) -> Choices:
    """The settings with the best Recall@5 + MRR@5 on `valid`, after a fit on `environment`."""
    # The last layer goes first: what it does about repeats changes what suits the others.
    layers = METHODS[name][::-1]
    space = {key: values for layer in layers for key, values in layer.space.items()}
    start = {key: getattr(layer.settings, key) for layer in layers for key in layer.space}
    targets = log.targets(log.sessions("valid"))
    if not (space and len(targets)):
        return start
    targets = np.sort(np.random.default_rng(seed).permutation(targets)[:_VALID_TARGETS])
    fit = fitter(name, log, log.sessions("environment"))

    def quality(choices: Choices) -> float:
        ranks = fit(choices | {"seed": seed}).rank(targets)
        return float(np.mean((ranks <= _JUDGED_AT) * (1 + 1 / ranks)))

    return climb(quality, start, space)


def climb(
    quality: Callable[[Choices], float], start: Choices, space: Mapping[str, Sequence[Any]]
) -> Choices:
    """Coordinate search: move one setting along its values for as long as `quality` rises."""
    judge = lru_cache(maxsize=None)(lambda choices: quality(dict(choices)))
    best = start
    for _ in range(_PASSES):
        for key, values in space.items():
            here = values.index(best[key])
            for direction in (values[:here][::-1], values[here + 1 :]):
                for value in direction:
                    trial = best | {key: value}
                    if judge(tuple(best.items())) >= judge(tuple(trial.items())):
                        break
                    best = trial
                if best[key] != values[here]:
                    break
    return best
