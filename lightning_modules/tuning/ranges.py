"""The ranges that `hgru tune` searches, and how a trial draws from them."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from optuna import Study, Trial
from optuna.distributions import BaseDistribution
from optuna.distributions import CategoricalDistribution as OneOf
from optuna.distributions import FloatDistribution as Between
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from hgru_gym._support.seeding import derive_seed
from hgru_gym.errors import require, require_choice
from hgru_gym.model.backbone import backbone_class
from lightning_modules.presets import RunSettings

Ranges = Mapping[str, OneOf | Between]

_DROPOUTS = ("session_dropout", "user_dropout", "init_dropout")
RANGES: dict[str, dict[str, Ranges]] = {
    "default": {
        "model": {
            "hidden_size": OneOf([64, 100, 160, 256]),
            "learning_rate": Between(0.02, 0.3, log=True),
            "weight_decay": Between(1e-3, 0.1, log=True),
            "negative_alpha": Between(0.0, 1.0),
            **dict.fromkeys((*_DROPOUTS, "embedding_dropout"), Between(0.0, 0.6)),
        },
        "agent": {
            "group_rate": Between(2e-4, 1e-2, log=True),
            "group_noise": Between(0.02, 0.4, log=True),
            "actor_rate": Between(2e-5, 2e-3, log=True),
            "critic_rate": Between(1e-4, 5e-3, log=True),
            "batch_size": OneOf([128, 256, 512, 1024]),
            "noise": Between(0.05, 0.6),
            "reward_scale": Between(1.0, 10.0, log=True),
            "action_penalty": Between(1e-4, 0.1, log=True),
            "gamma": Between(0.0, 0.99),
            "tau": Between(5e-4, 0.05, log=True),
        },
    },
    # Section 5.1.3.
    "thesis": {
        "model": {
            "learning_rate": OneOf([0.05, 0.1, 0.15, 0.2]),
            **dict.fromkeys(_DROPOUTS, OneOf([0.0, 0.1, 0.2, 0.3])),
        },
        "agent": {
            **dict.fromkeys(("actor_rate", "critic_rate"), OneOf([1e-7, 1e-6, 1e-5, 1e-4])),
            "batch_size": OneOf([100, 200]),
            "gamma": OneOf([0.9, 0.95, 0.99]),
            "tau": OneOf([5e-4, 1e-3]),
        },
    },
}
_RANDOM_TRIALS = 8
_REDRAWS = 1000


def ranges_of(name: str, target: str, settings: RunSettings, fixed: Collection[str] = ()) -> Ranges:
    require_choice("ranges", name, RANGES)
    require_choice("target", target, RANGES[name])
    ranges = RANGES[name][target]
    for field in fixed:
        require_choice("setting in --fixed", field, ranges)
    if name == "default" and not settings.agent.env.carry:
        # An action then has no later effect, so there is nothing to discount.
        fixed = (*fixed, "gamma", "tau")
    if name == "default":
        fixed = (*fixed, *settings.agent.unread)
        if settings.agent.group_size > 1:  # the reward's scale then only does what the penalty does
            fixed = (*fixed, "reward_scale")
    if target == "model":
        fixed = (*fixed, *backbone_class(settings.model).training_scheme().ignores)
    ranges = {field: values for field, values in ranges.items() if field not in fixed}
    require(bool(ranges), "--fixed leaves nothing to search: name fewer settings.")
    return ranges


def suggest(trial: Trial, ranges: Ranges) -> dict[str, Any]:
    return {
        field: trial.suggest_categorical(field, values.choices)
        if isinstance(values, OneOf)
        else trial.suggest_float(field, values.low, values.high, log=values.log)
        for field, values in ranges.items()
    }


class FreshSampler(BaseSampler):
    """TPE that starts from the `base` settings and does not repeat a trial.

    Each trial is seeded by its number, so workers that share a seed still draw differently.
    """

    def __init__(self, ranges: Ranges, base: object, seed: int) -> None:
        self._ranges, self._seed = ranges, seed
        self._base = {field: getattr(base, field) for field in ranges}

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return dict(self._ranges)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        states = (TrialState.RUNNING, TrialState.COMPLETE, TrialState.PRUNED)
        taken = [other.params for other in study.get_trials(deepcopy=False, states=states)]
        for values in self._candidates(study, trial, search_space):
            if values and values not in taken:
                break
        return values

    def sample_independent(self, study: Study, trial: FrozenTrial, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("All settings are drawn together.")

    def _candidates(
        self, study: Study, trial: FrozenTrial, space: dict[str, BaseDistribution]
    ) -> Iterator[dict[str, Any]]:
        # Offered to every trial, as the first that took them may have failed.
        if all(map(_holds, self._ranges.values(), self._base.values())):
            yield self._base
        seed = derive_seed(self._seed, trial.number) % 2**32
        tpe = TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS, constant_liar=True)
        yield tpe.sample_relative(study, trial, space)  # empty during the random trials
        random = RandomSampler(seed)
        for _ in range(_REDRAWS):
            yield {
                name: random.sample_independent(study, trial, name, space[name]) for name in space
            }


def _holds(values: OneOf | Between, value: Any) -> bool:
    if isinstance(values, OneOf):
        return value in values.choices
    return values.low <= value <= values.high
