"""Searching the model's or the agent's settings. Any number of workers can share a study."""

import hashlib
import json
import re
import warnings
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from lightning import Callback, Trainer
from optuna.trial import FrozenTrial, TrialState

from hgru_gym._support.files import reserve, write_json
from hgru_gym._support.seeding import derive_seed
from hgru_gym.agents.normalizer import RewardNormalizer
from hgru_gym.envs.rewards import ACCURACY
from hgru_gym.errors import DivergenceError, InputError, require
from hgru_gym.runs.claim import LOCK, claimed, free_folder, start_inventory
from hgru_gym.runs.ownership import TUNING
from hgru_gym.runs.prepared import Prepared
from hgru_gym.runs.run import Run, log_digest
from hgru_gym.runs.settings import differences
from lightning_modules.fitter import Fitter
from lightning_modules.isolation import isolated_from_host
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.modules.metrics import CHOICE_METRIC, REWARD_METRIC
from lightning_modules.modules.model import HGRU4RECModule
from lightning_modules.pipeline import Stages, require_buildable, require_trainable
from lightning_modules.presets import RunSettings
from lightning_modules.tracking import Tracker
from lightning_modules.tuning.ranges import Ranges, enqueue_base, ranges_of, suggest
from lightning_modules.tuning.storage import DATABASE, join_study, local_url, open_storage

_ENVIRONMENT = "models/environment"
# A running trial does not count, as its worker may be dead.
_FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)


@dataclass(frozen=True)
class SearchResult:
    """The best trial, the number of finished ones, the best config's path, and the metric."""

    best: FrozenTrial
    trials: int
    config: Path
    metric: str

    def describe(self) -> str:
        """Return the summary that `hgru tune` prints."""
        text = f"Best of {self.trials} trials: {_describe(self.best, self.metric)}\n"
        if self.best.user_attrs["best_epoch"] == 0:
            text += "No trial beat the neutral policy on valid.\n"
        return f"{text}Train with it: hgru run LOG --out DIR --config {self.config}"


@isolated_from_host()
def tune(
    source: Any,
    out: str | Path,
    settings: RunSettings = RunSettings(),
    *,
    items: Any = None,
    target: str = "model",
    ranges: str = "default",
    fixed: Collection[str] = (),
    trials: int = 20,
    storage: str | None = None,
    name: str | None = None,
    fitter: Fitter = Fitter(),
) -> SearchResult:
    """Work on an Optuna study until it has `trials` finished trials, as `hgru tune` does.

    Args:
        source: As for `run_pipeline`.
        out: The folder for the prepared log, the local storage and the best config.
        settings: The settings that trials start from.
        items: As for `run_pipeline`.
        target: `model` or `agent`.
        ranges: `default` or `thesis`.
        fixed: Settings to leave out of the search.
        trials: How many trials the study should have, over all workers.
        storage: An Optuna database URL. None is a file in `out`.
        name: The study's name in the storage. None is the target.
        fitter: Where to train.
    """
    out = free_folder(out, TUNING)
    name = name or target
    device = fitter.device  # refuses a bad accelerator before a trial is spent on it
    require_buildable(settings.model, [settings.agent])
    space = ranges_of(ranges, target, settings, fixed)
    require(trials >= 1, f"--trials must be at least 1; it is {trials}.")
    require(
        re.fullmatch(r"[\w.-]{1,100}", name) is not None,
        f"--study {name!r} also names a file: use up to 100 letters, digits, dots and dashes.",
    )
    prepared = Prepared.of(source, settings.data, items)
    settings = replace(settings, data=prepared.settings)
    require_trainable(prepared, [settings.agent] if target == "agent" else [])

    base = getattr(settings, target)
    basis = {
        "log": log_digest(prepared.log),
        "target": target,
        **vars(settings),
        "ranges": {field: vars(values) for field, values in space.items()},
    }
    metric = CHOICE_METRIC
    if target == "agent":
        env = settings.agent.env
        basis["reward_digest"] = RewardNormalizer.of(env, prepared.log, device).digest
        metric = CHOICE_METRIC if env.reward in ACCURACY else REWARD_METRIC
    config = out / f"best-{name}.json"
    lock = FileLock(out / LOCK)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    with ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with lock:
            start_inventory(out, TUNING)
            reserve(config)
            write_json(out / TUNING, {"format": 1})
            if not storage:
                reserve(out / DATABASE)
            database = stack.enter_context(open_storage(storage or local_url(out)))
            study = join_study(database, name, basis)
            optuna.storages.fail_stale_trials(study)
            enqueue_base(study, space, base)
        study.pruner = optuna.pruners.MedianPruner(4, n_warmup_steps=base.epochs // 3)
        run = _shared_run(out, source, prepared, settings, target, fitter)
        return _Worker(run, settings, target, space, metric, fitter, lock).work(
            study, trials, config
        )


def _shared_run(
    out: Path, source: Any, prepared: Prepared, settings: RunSettings, target: str, fitter: Fitter
) -> Run:
    """Return the run that trials read. The first worker makes it while the others wait."""
    log = {"log": log_digest(prepared.log), "data": settings.data}
    model = {"seed": settings.seed, "settings": settings.model}
    # It is found by its contents, as a release with a new setting would name it differently.
    for manifest in sorted(out.glob("runs/*/run.json")):
        with suppress(InputError):  # another worker is making it
            run = Run(manifest.parent)
            is_same = not any(differences(run.manifest, log)) and run.holds(prepared.log)
            if is_same and (target == "model" or _has_model(run, model)):
                return run
    identity = json.dumps([log, target == "agent" and model], default=asdict)
    path = out / "runs" / hashlib.sha256(identity.encode()).hexdigest()[:12]
    with FileLock(path.with_suffix(".lock")), claimed(path, prepared) as run:
        if target == "agent":
            if not run.has(_ENVIRONMENT) and (donor := Run.at(source)) and _has_model(donor, model):
                run.save(_ENVIRONMENT, *donor.load(_ENVIRONMENT))
            Stages(run, settings, fitter, Tracker()).model(
                "environment", settings.model, "environment"
            )
    return run


def _has_model(run: Run, model: dict[str, Any]) -> bool:
    """Return whether the run holds a fully trained environment model with this metadata."""
    metadata = run.current_metadata(_ENVIRONMENT)
    return not (metadata.get("cut_short") or any(differences(metadata, model)))


@dataclass(frozen=True)
class _Worker:
    """One process's part in a study."""

    run: Run
    settings: RunSettings
    target: str
    ranges: Ranges
    metric: str
    fitter: Fitter
    lock: FileLock

    def work(self, study: optuna.Study, trials: int, config: Path) -> SearchResult:
        """Run trials until the study has enough, and keep the best settings in `config`."""
        while True:
            finished = len(study.get_trials(states=_FINISHED))
            best = None
            # Under the lock, an older best cannot overwrite a newer one.
            with self.lock:
                if study.get_trials(states=[TrialState.COMPLETE]):
                    best = study.best_trial
                    write_json(config, asdict(self._settings_with(best.params)))
            if finished >= trials:
                break
            study.optimize(self._score, n_trials=1, gc_after_trial=True, callbacks=[self._report])
        if best is None:
            raise InputError(
                "Every trial diverged: raise --trials, or start a new --study with a lower "
                "learning rate that --fixed names."
            )
        return SearchResult(best, finished, config, self.metric)

    def _score(self, trial: optuna.Trial) -> float:
        seed = self.settings.seed
        # Under the lock, the next worker to draw sees what this one drew.
        with self.lock:
            values = suggest(trial, self.ranges, derive_seed(seed, trial.number) % 2**32)
        settings = self._settings_with(values)
        make: Any = partial(HGRU4RECModule, cuda_graphs=settings.agent.cuda_graphs)
        if self.target == "agent":
            make = DDPGModule
        tuned = getattr(settings, self.target)
        module = make(self.run, tuned, name=f"trial {trial.number}", seed=seed, store=False)
        try:
            self.fitter.fit(module, callbacks=[_Pruning(trial, self.metric)])
        except DivergenceError:
            # Unlike a failed trial, a pruned one counts, and steers the sampler away.
            trial.set_user_attr("diverged", True)
            raise optuna.TrialPruned from None
        trial.set_user_attr("best_epoch", module.best_epoch)
        return module.highest(self.metric)

    def _settings_with(self, values: dict[str, Any]) -> RunSettings:
        tuned = replace(getattr(self.settings, self.target), **values)
        return replace(self.settings, **{self.target: tuned})

    def _report(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self.fitter.say(_describe(trial, self.metric))


@dataclass
class _Pruning(Callback):
    """Reports the best score on `valid` after each epoch, and ends a trial that lags."""

    trial: optuna.Trial
    metric: str

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.trial.report(pl_module.highest(self.metric), trainer.current_epoch + 1)
        if not pl_module.finished() and self.trial.should_prune():
            raise optuna.TrialPruned


def _describe(trial: FrozenTrial, metric: str) -> str:
    if trial.state == TrialState.COMPLETE:
        ending = f"{metric} {trial.value:.4f}"
    else:
        ending = "diverged" if trial.user_attrs.get("diverged") else "pruned"
    values = ", ".join(f"{field}={value:.4g}" for field, value in trial.params.items())
    return f"trial {trial.number}, {ending} ({values})"
