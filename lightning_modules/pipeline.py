"""The main job: prepare, train the models and the agent, score every method, and report."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import Callback

from hgru_gym._support.devices import release_memory, using_threads
from hgru_gym._support.files import write_json
from hgru_gym._support.graphs import use_graphs
from hgru_gym._support.imports import OWN_BACKBONE, allow_imports
from hgru_gym.agents.controls import CONTROL_NAMES
from hgru_gym.agents.normalizer import RewardNormalizer
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.errors import require, require_choice
from hgru_gym.evaluation.scoring import Scorer
from hgru_gym.models.backbone import backbone_class
from hgru_gym.models.settings import ModelSettings
from hgru_gym.recommender.states import store_states
from hgru_gym.report.outputs import write_outputs
from hgru_gym.runs import Run
from hgru_gym.runs.claim import SAME_SETTINGS, claimed, free_folder
from hgru_gym.runs.methods import AGENT, ENVIRONMENT, FINAL, FLAT, FLAT_CHOOSER, Method
from hgru_gym.runs.prepared import Prepared
from hgru_gym.runs.settings import require_same
from lightning_modules.baseline_search import CHEAP, TUNED, score_baselines
from lightning_modules.fitter import Fitter
from lightning_modules.isolation import isolated_from_host
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.modules.base import StageModule
from lightning_modules.modules.model import HGRU4RECModule, training_class
from lightning_modules.presets import RunSettings
from lightning_modules.tracking import Tracker

OPTIONAL_METHODS = (*CONTROL_NAMES, FLAT, str(Method(ENVIRONMENT, AGENT)), *TUNED)


@isolated_from_host()
def run_pipeline(
    source: Any,
    out: str | Path,
    settings: RunSettings = RunSettings(),
    *,
    items: Any = None,
    methods: Collection[str] = (),
    extra_agents: Mapping[str, AgentSettings] | None = None,
    fitter: Fitter = Fitter(),
    tracker: Tracker | None = None,
    overwrite: bool = False,
    show_ids: bool = False,
) -> dict[str, Any]:
    """Make a run as `hgru run` does, reusing finished stages, and return its `results.json`.

    Args:
        source: A log's path, a polars or pandas frame, a run folder, or None for the demo.
        out: The run folder.
        settings: The run's settings.
        items: A catalogue's path or frame: item ids with names, categories or values.
        methods: More methods to score, from `OPTIONAL_METHODS`.
        extra_agents: More agents to train against the same model, by name.
        fitter: Where to train.
        tracker: The experiment tracker for the stages and the results.
        overwrite: Replace a run that is in `out`.
        show_ids: Put a test session, and the notices that may quote ids, in the report.
    """
    out = free_folder(out)
    tracker = tracker or Tracker()
    agents = {AGENT: settings.agent, **(extra_agents or {})}
    for method in methods:
        require_choice("method", method, OPTIONAL_METHODS)
    device = fitter.device
    for agent in agents.values():
        use_graphs(agent.cuda_graphs, device)
    require(
        not settings.agent.env.simulated,
        "A run's own agent is trained in log replay: leave `user` out, then use `hgru simulate`.",
    )
    require_buildable(settings.model, agents.values())
    prepared = Prepared.of(source, settings.data, items)
    settings = replace(settings, data=prepared.settings)
    require_trainable(prepared, agents.values())
    normalizers = {
        name: RewardNormalizer.of(agent.env, prepared.log, device) for name, agent in agents.items()
    }

    with claimed(out, prepared, overwrite) as run:
        # Until something is trained, a mistake in the settings can be corrected in place.
        begun = run.names("models") or any(run.path.glob("checkpoints/*.ckpt"))
        if begun and (run.path / "config.json").exists():
            require_same(run.read_json("config.json"), settings, str(run), SAME_SETTINGS)
        stages = Stages(run, settings, fitter, tracker)
        stages.is_stored("models/environment", settings.model)
        write_json(run.path / "config.json", asdict(settings))
        fitter.say(prepared.describe())
        del prepared  # the run reads its own copy of the log
        stages.model(ENVIRONMENT, settings.model, "environment")
        # The final model and the agent each need only `environment`.
        with stages.meanwhile(partial(stages.final_model, ENVIRONMENT, FINAL, settings.model)):
            stages.agent(AGENT, agents[AGENT])
        if FLAT in methods:
            flat = replace(
                settings.model,
                hierarchical=False,
                backbone=OWN_BACKBONE,
                weights=None,
                fine_tune=False,
            )
            stages.model(FLAT_CHOOSER, flat, "environment")
            stages.final_model(FLAT_CHOOSER, FLAT, flat)
        for name, agent in agents.items():
            stages.agent(name, agent)
            stored = f"agents/{name}"
            normalizers[name].require_same(
                run.metadata(stored).get("reward"), str(run.file(stored))
            )
        store_states(run, device)
        release_memory()
        scorer = Scorer(run, device, fitter.say)
        scorer.networks(envs={name: agent.env for name, agent in agents.items()}, optional=methods)
        for name in CONTROL_NAMES:
            if name in methods:
                scorer.control(name, settings.seed)
        tuned = (name for name in TUNED if name in methods)
        score_baselines(scorer, (*CHEAP, *tuned), settings.seed, agents[AGENT].env)
        results = write_outputs(run, show_ids)
        tracker.results(run.path, results, asdict(settings))
        return results


def require_buildable(model: ModelSettings, agents: Collection[AgentSettings]) -> None:
    """Refuse, before a log is read, a backbone that cannot be imported or acted on."""
    allow_imports(model.class_path)
    backbone = backbone_class(model)
    for agent in agents:
        agent.env.require_fits(backbone)


def require_trainable(prepared: Prepared, agents: Collection[AgentSettings]) -> None:
    """Refuse, before any training, a log on which a later stage would fail."""
    log = prepared.log
    for split in ("environment", "valid", "test"):
        require(
            len(log.with_targets(log.sessions(split))) > 0,
            f"The {split} split has no target: bring a log with more users and sessions, or "
            "loosen the --data.min_* filters.",
        )
    learnt, sessions = log.learnt("environment")
    require(
        len(learnt.targets(sessions)) > 0,
        "The filters leave the network nothing to learn from: bring a log in which items come up "
        "more often, or loosen the --data.min_* filters.",
    )
    for agent in agents:
        agent.env.playable(log, "agent")


class Stages:
    """Trains the models and agents that the run folder does not hold yet."""

    def __init__(self, run: Run, settings: RunSettings, fitter: Fitter, tracker: Tracker) -> None:
        self.run = run
        self.settings = settings
        self.fitter = fitter
        self.tracker = tracker

    def model(
        self,
        name: str,
        settings: ModelSettings,
        sessions: Literal["environment", "train"],
        **options: Any,
    ) -> None:
        """Train a model on `sessions`, unless it is stored. `options` go to its module."""
        if not self.is_stored(f"models/{name}", settings):
            options |= {"sessions": sessions, "cuda_graphs": self.settings.agent.cuda_graphs}
            self._fit(HGRU4RECModule, settings=settings, name=name, **options)

    def final_model(
        self, chooser: str, name: str, settings: ModelSettings, callbacks: Sequence[Callback] = ()
    ) -> None:
        """Train a model on all sessions, for a time set by `chooser`'s best epoch on `valid`."""
        epochs = self.run.metadata(f"models/{chooser}")["best_epoch"]
        start = None
        ignored = training_class(settings).ignored_settings
        if settings.warm_start and settings.weights is None and "warm_start" not in ignored:
            epochs = (epochs + 1) // 2
            start = chooser
        self.model(
            name, replace(settings, epochs=epochs), "train", start=start, callbacks=callbacks
        )

    @contextmanager
    def meanwhile(self, model: Callable[[Sequence[Callback]], None]) -> Iterator[None]:
        """Train a model in the background if a core is spare and it is safe, or else first."""
        scheme = training_class(self.settings.model)
        has_cores = self.fitter.device.type == "cpu" and torch.get_num_threads() > 1
        if has_cores and not (scheme.uses_global_rng or self.tracker.takes_turns):
            with _in_background(model):
                yield
        else:
            model(())
            yield

    def agent(self, name: str, settings: AgentSettings) -> None:
        """Train an agent, unless it is stored."""
        if not self.is_stored(f"agents/{name}", settings):
            self._fit(DDPGModule, settings=settings, name=name)

    def is_stored(self, name: str, settings: ModelSettings | AgentSettings) -> bool:
        """Return whether the run holds `name`. Refuse one with other settings, or cut short."""
        if not self.run.has(name):
            return False
        stored = self.run.metadata(name)
        file = str(self.run.file(name))
        require_same(
            stored, {"seed": self.settings.seed, "settings": settings}, file, SAME_SETTINGS
        )
        require(
            not stored.get("cut_short"),
            f"{file} was cut short by a --trainer flag: delete it to train it in full, or score "
            "it as it is with `hgru evaluate`.",
        )
        return True

    def _fit(
        self, make: Callable[..., StageModule], callbacks: Sequence[Callback] = (), **options: Any
    ) -> None:
        module = make(self.run, seed=self.settings.seed, **options)
        with self.tracker.stage(module) as loggers:
            self.fitter.fit(module, loggers, callbacks)
        del module, loggers
        release_memory()  # a module and its Trainer hold each other, and with them large tables


class _BackgroundControl(Callback):
    """Tells the main thread that a stage has started, and lets that thread cancel it."""

    def __init__(self) -> None:
        self.started = threading.Event()
        self.cancelled = threading.Event()

    def on_train_start(self, *_: Any) -> None:
        self.started.set()

    def on_train_batch_start(self, *_: Any) -> None:
        if self.cancelled.is_set():
            raise CancelledError


@contextmanager
def _in_background(stage: Callable[[Sequence[Callback]], None]) -> Iterator[None]:
    """Run `stage(callbacks)` during the block, each on half of torch's threads.

    A stage's operations are too small to keep a second core busy, so this saves a fifth of a run.
    The shares are fixed, so that no result depends on which ends first. If the block fails or is
    interrupted, the stage stops at its next step, and keeps its last whole epoch.
    """
    threads = torch.get_num_threads()
    control = _BackgroundControl()
    with using_threads(threads - threads // 2), ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(using_threads(threads // 2)(stage), [control])
            future.add_done_callback(lambda _: control.started.set())
            # As it starts, a Trainer puts back the global generator that weights are drawn from.
            control.started.wait()
            if future.done():
                future.result()
            yield
            future.result()
        finally:
            control.cancelled.set()
