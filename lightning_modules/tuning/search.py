"""Searching the model's or the agent's settings. Any number of workers can share a study."""

import hashlib
import json
import re
import warnings
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from lightning import Callback, LightningModule, Trainer
from optuna.trial import FrozenTrial, TrialState

from hgru_gym._support.files import reserve, write_bytes, write_json
from hgru_gym._support.threads import sharing_cores
from hgru_gym.agent.probe import Probe
from hgru_gym.envs.rewards import ACCURACY
from hgru_gym.errors import DivergenceError, InputError, require
from hgru_gym.runs.claim import LOCK, claimed, free_folder, start_inventory
from hgru_gym.runs.ownership import TUNING
from hgru_gym.runs.prepared import Prepared
from hgru_gym.runs.run import Run, log_digest
from hgru_gym.runs.settings import differences
from lightning_modules.fitting.fitter import Fitter
from lightning_modules.fitting.isolation import isolated_from_host
from lightning_modules.pipeline import Stages, require_buildable, require_trainable
from lightning_modules.presets import RunSettings
from lightning_modules.stages.agent_module import DDPGModule
from lightning_modules.stages.judging import CHOICE_METRIC, REWARD_METRIC
from lightning_modules.stages.model_module import HGRU4RECModule
from lightning_modules.stages.stage import StageModule
from lightning_modules.tracking.tracker import Tracker
from lightning_modules.tuning.ranges import FreshSampler, Ranges, ranges_of, suggest
from lightning_modules.tuning.storage import DATABASE, join_study, local_url, opened

_ENVIRONMENT = "models/environment"
# A running trial does not count: its worker may be dead.
_FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)


@dataclass(frozen=True)
class SearchResult:
    best: FrozenTrial
    trials: int
    config: Path
    metric: str

    def describe(self) -> str:
        lines = [f"Best of {self.trials} trials: {_describe(self.best, self.metric)}"]
        if self.best.user_attrs["best_epoch"] == 0:
            lines.append("No trial beat the neutral policy on valid.")
        return "\n".join([*lines, f"Train with it: hgru run LOG --out DIR --config {self.config}"])


@isolated_from_host()
def tune(
    source: Any,
    out: str | Path,
    settings: RunSettings | None = None,
    *,
    items: Any = None,
    target: str = "model",
    ranges: str = "default",
    fixed: Collection[str] = (),
    trials: int = 20,
    storage: str | None = None,
    name: str | None = None,
    fitter: Fitter | None = None,
) -> SearchResult:
    """What `hgru tune` does: work on a study until it has `trials` finished trials.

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
    settings, fitter, out = settings or RunSettings(), fitter or Fitter(), free_folder(out, TUNING)
    require_buildable(settings.model, [settings.agent])
    name, space = name or target, ranges_of(ranges, target, settings, fixed)
    require(trials >= 1, f"--trials must be at least 1; it is {trials}.")
    require(
        re.fullmatch(r"[\w.-]{1,100}", name) is not None,
        f"--study {name!r} also names a file: use up to 100 letters, digits, dots and dashes.",
    )
    _ = fitter.device  # refuses a bad accelerator before a trial is spent on it
    prepared = Prepared.of(source, settings.data, items)
    settings = replace(settings, data=prepared.settings)
    require_trainable(prepared, [settings.agent] if target == "agent" else [])
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)

    base = getattr(settings, target)
    basis = {
        "log": log_digest(prepared.log),
        "target": target,
        **vars(settings),
        "ranges": {field: vars(values) for field, values in space.items()},
    }
    if target == "agent":
        basis["reward_digest"] = Probe.of(settings.agent.env, prepared.log, fitter.device).digest
    sampler = FreshSampler(space, base, settings.seed)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=base.epochs // 3)
    config, lock = out / f"best-{name}.json", FileLock(out / LOCK)
    with ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with lock:
            start_inventory(out, TUNING)
            reserve(config)
            write_json(out / TUNING, {"format": 1})
            if not storage:
                reserve(out / DATABASE)
            database = stack.enter_context(opened(storage or local_url(out)))
            study = join_study(database, name, basis, sampler, pruner)
        stack.enter_context(sharing_cores())
        run = _shared_run(out, source, prepared, settings, target, fitter)
        worker = _Worker(study, run, settings, target, space, fitter, lock)
        return worker.work(trials, config)


def _shared_run(
    out: Path, source: Any, prepared: Prepared, settings: RunSettings, target: str, fitter: Fitter
) -> Run:
    """The run that trials read. The first worker makes it while the others wait."""
    log = {"log": log_digest(prepared.log), "data": settings.data}
    model = {"seed": settings.seed, "settings": settings.model}
    # Found by what it holds, as a new setting changes the name that it would get.
    for manifest in sorted(out.glob("runs/*/run.json")):
        with suppress(InputError):  # another worker is making it
            run = Run(manifest.parent)
            is_same = not any(differences(run.manifest, log)) and run.holds(prepared.log)
            if is_same and (target == "model" or _has(run, model)):
                return run
    identity = json.dumps([*log.values(), target == "agent" and model], default=asdict)
    path = out / "runs" / hashlib.sha256(identity.encode()).hexdigest()[:12]
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")), claimed(path, prepared) as run:
        if target == "agent":
            if not run.has(_ENVIRONMENT) and (donor := Run.at(source)) and _has(donor, model):
                reserve(run.file(_ENVIRONMENT))
                write_bytes(run.file(_ENVIRONMENT), donor.file(_ENVIRONMENT).read_bytes())
            stages = Stages(run, settings, fitter, Tracker())
            stages.model("environment", settings.model, "environment")
    return run


def _has(run: Run, model: dict[str, Any]) -> bool:
    """Whether the run holds a whole environment model with these facts."""
    facts = run.facts(_ENVIRONMENT) if run.has(_ENVIRONMENT) else {}
    return not (facts.get("cut_short") or any(differences(facts, model)))


@dataclass(frozen=True)
class _Worker:
    study: optuna.Study
    run: Run
    settings: RunSettings
    target: str
    ranges: Ranges
    fitter: Fitter
    lock: FileLock

    @property
    def _metric(self) -> str:
        is_accuracy = self.target == "model" or self.settings.agent.env.reward in ACCURACY
        return CHOICE_METRIC if is_accuracy else REWARD_METRIC

    def work(self, trials: int, config: Path) -> SearchResult:
        optuna.storages.fail_stale_trials(self.study)
        while self._count(*_FINISHED) < trials:
            self.study.optimize(self._score, n_trials=1, gc_after_trial=True, callbacks=[self._say])
            if self._count(TrialState.COMPLETE):
                self._write_best(config)
        require(
            self._count(TrialState.COMPLETE) > 0,
            "Every trial diverged: raise --trials, or start a new --study with a lower learning "
            "rate that --fixed names.",
        )
        return SearchResult(self._write_best(config), self._count(*_FINISHED), config, self._metric)

    def _score(self, trial: optuna.Trial) -> float:
        # Under the lock, the next worker to draw sees what this one drew.
        with self.lock:
            settings = self._settings_with(suggest(trial, self.ranges))
        path, name = str(self.run.path), f"trial {trial.number}"
        seed, graphs = settings.seed, settings.agent.cuda_graphs
        module = (
            DDPGModule(path, settings.agent, name, seed, store=False)
            if self.target == "agent"
            else HGRU4RECModule(
                path, settings.model, name=name, seed=seed, store=False, cuda_graphs=graphs
            )
        )
        try:
            self.fitter.fit(module, callbacks=[_Pruning(trial, self._metric)])
        except DivergenceError:
            # Unlike a failed trial, a pruned one counts, and steers the sampler away.
            trial.set_user_attr("diverged", True)
            raise optuna.TrialPruned from None
        trial.set_user_attr("best_epoch", module.best_epoch)
        return module.highest(self._metric)

    def _settings_with(self, values: dict[str, Any]) -> RunSettings:
        tuned = replace(getattr(self.settings, self.target), **values)
        return replace(self.settings, **{self.target: tuned})

    def _write_best(self, config: Path) -> FrozenTrial:
        # Under the lock, an older best cannot overwrite a newer one.
        with self.lock:
            best = self.study.best_trial
            write_json(config, asdict(self._settings_with(best.params)))
        return best

    def _count(self, *states: TrialState) -> int:
        return len(self.study.get_trials(deepcopy=False, states=states))

    def _say(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self.fitter.say(_describe(trial, self._metric))


class _Pruning(Callback):
    """Reports the best score on `valid` after each epoch, and ends a trial that lags."""

    def __init__(self, trial: optuna.Trial, metric: str) -> None:
        self._trial, self._metric = trial, metric

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, StageModule)
        self._trial.report(pl_module.highest(self._metric), trainer.current_epoch + 1)
        if not pl_module.finished() and self._trial.should_prune():
            raise optuna.TrialPruned


def _describe(trial: FrozenTrial, metric: str) -> str:
    if trial.state == TrialState.COMPLETE:
        ending = f"{metric} {trial.value:.4f}"
    else:
        ending = "diverged" if trial.user_attrs.get("diverged") else "pruned"
    values = ", ".join(f"{field}={value:.4g}" for field, value in trial.params.items())
    return f"trial {trial.number}, {ending} ({values})"
