"""Weights & Biases: a run for each stage and one for the results, all in one group."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import wandb
from lightning.pytorch.loggers import Logger, WandbLogger

from hgru_gym._support.files import local_path
from hgru_gym.errors import InputError, require
from hgru_gym.evaluation.results import gains_over_base
from hgru_gym.evaluation.statistics import HEADLINE, METRICS
from hgru_gym.report import holds_no_ids
from hgru_gym.runs.ownership import SIMULATION, own_files
from lightning_modules.isolation import restored_variables
from lightning_modules.modules.base import StageModule
from lightning_modules.tracking import Tracker

DEFAULT_PROJECT = "hgru-gym"
# The keys that the dashboard reads.
RESULTS_TABLE = "results"
SUBSETS_TABLE = "subsets"
SERVED_KEY = "served/{}"
GAIN_KEY = "served/{}_gain"

_STAGING_VARIABLES = ("WANDB_DATA_DIR", "WANDB_CACHE_DIR")
_STAGE_AXES = {"models": "epoch", "agents": "env_steps"}
_SUMMARY = ("served", "split", "best_baseline", "verdict", "verdict_text")
_GAIN_FIGURES = ("gain", "low", "high", "p")
_SLICE_FIGURES = ("label", "low", "high", "targets", "sessions", "users")
# Of the files that match, only those that hgru wrote are uploaded.
_RESULT_FILES = ("results.json", "study.json", "logs/*/*/metrics.csv")
_PRIVATE_FILES = (
    *("run.json", "config.json", "data.json", "ids.json", "log.safetensors", "ranks.parquet"),
    *("models/*.safetensors", "agents/*.safetensors", "ranks/*.safetensors", SIMULATION),
)
# The other data settings describe the user's file, and can quote what is in it.
_DATA_SETTINGS = (
    *("format", "ignore_sessions", "idle_minutes", "split", "test_share"),
    *("min_item_events", "min_session_events", "min_user_sessions"),
)


@contextmanager
def wandb_errors() -> Iterator[None]:
    """Turn a failure of W&B into an `InputError`."""
    try:
        yield
    except wandb.Error as error:
        raise InputError(
            f"W&B failed ({error}): check the network, `wandb login`, WANDB_ENTITY and "
            "WANDB_PROJECT, and repeat the command."
        ) from error


@contextmanager
def _staged_in_wandb_dir() -> Iterator[None]:
    """Keep W&B's copies of tables and artifacts in its own folder, not in the user's home."""
    folder = Path(os.environ.get("WANDB_DIR", "")).expanduser().resolve() / "wandb"
    with restored_variables(*_STAGING_VARIABLES):
        os.environ.update(dict.fromkeys(_STAGING_VARIABLES, str(folder / "staged")))
        yield


def is_online() -> bool:
    """Return whether W&B is set to upload."""
    return wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")


def project_name() -> str:
    """Return the W&B project that runs go to."""
    return wandb.setup().settings.project or DEFAULT_PROJECT


def require_login(other_way: str = "") -> None:
    """Refuse to continue without a W&B login. `other_way` ends the message."""
    require(
        # While a run is active, `login` answers False without looking.
        wandb.run is not None or wandb.login(prompt=False),
        f"W&B has no login: run `wandb login` or set WANDB_API_KEY{other_way}.",
    )


class WandbTracker(Tracker):
    """Sends the curves and results of the job that writes to `out`. Creating one checks the login.

    It sends ids and events only if `run_folder` is set.
    """

    takes_turns = True

    def __init__(self, out: str | Path, quiet: bool = False, run_folder: bool = False) -> None:
        self._out = local_path(out).resolve()
        self._quiet = quiet
        self._run_folder = run_folder
        with wandb_errors(), _staged_in_wandb_dir():
            if is_online():
                require_login(", or set WANDB_MODE=offline to keep the runs on disk")
        # The same folder gives the same group, so a resumed job stays together.
        suffix = hashlib.sha256(os.fsencode(self._out)).hexdigest()[:6]
        self._job = f"{_plain(self._out.name)}-{suffix}"

    @contextmanager
    def stage(self, module: StageModule) -> Iterator[list[Logger]]:
        job_type = module.folder.removesuffix("s")
        with self._run(module.run.path, module.name, job_type) as run:
            for keys in ("train/*", "valid/*"):
                run.define_metric(keys, step_metric=_STAGE_AXES[module.folder])
            yield [WandbLogger(experiment=run)]

    def results(self, folder: Path, results: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        kind = "study" if "seeds" in results else "run"
        with self._run(folder, "results", f"{kind}-results") as run:
            data = {name: config["data"][name] for name in _DATA_SETTINGS}
            run.config.update(dict(config) if self._run_folder else {**config, "data": data})
            run.log({**_headline(results), **_tables(results), **_slice_charts(results)})
            run.summary.update({key: results[key] for key in _SUMMARY})
            run.log_artifact(self._artifact(folder, kind))

    @contextmanager
    def _run(self, folder: Path, name: str, job_type: str) -> Iterator[wandb.Run]:
        """Yield a new W&B run in the job's group, and finish it afterwards."""
        with wandb_errors(), _staged_in_wandb_dir():
            run = wandb.init(
                project=project_name(),
                group=wandb.setup().settings.run_group or self._job,
                name=f"{folder.resolve().name}/{name}",
                job_type=job_type,
                # Left to WANDB_RUN_ID, every stage would be the same run.
                id=secrets.token_hex(6),
                reinit="create_new",
                settings=wandb.Settings(
                    quiet=True,
                    silent=self._quiet,
                    console="off",
                    # These would send the command line, paths, code and uncommitted changes.
                    x_disable_meta=True,
                    disable_git=True,
                    save_code=False,
                ),
            )
            # Not `with run`, which prints a traceback above our one-line errors.
            exit_code = 1
            try:
                yield run
                exit_code = 0
            finally:
                run.finish(exit_code)

    def _artifact(self, folder: Path, kind: str) -> wandb.Artifact:
        """Return an artifact with those of hgru's files in `folder` that may be sent."""
        seed = "" if folder.resolve() == self._out else f"-{_plain(folder.name)}"
        artifact = wandb.Artifact(self._job + seed, type=f"hgru-{kind}")
        patterns = [*_RESULT_FILES, *(_PRIVATE_FILES if self._run_folder else ())]
        if self._run_folder or holds_no_ids(folder / "report.html"):
            patterns.append("report.html")
        for name in sorted(own_files(folder)):
            if (folder / name).is_file() and any(fnmatch(name, one) for one in patterns):
                artifact.add_file(str(folder / name), name, skip_cache=True)
        return artifact


def _plain(name: str) -> str:
    """Return `name` in the characters and the length that W&B allows for an artifact."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:50]


def _headline(results: Mapping[str, Any]) -> dict[str, float]:
    """Return each method's overall metrics, and the served method's with its gains."""
    served = results["served"]
    figures = {}
    for metric in METRICS:
        for method, subsets in results["test"].items():
            figures[f"test/{method}/{metric}"] = subsets["all"][metric]
        figures[SERVED_KEY.format(metric)] = figures[f"test/{served}/{metric}"]
    for metric, lead in gains_over_base(results, served).items():
        figures[GAIN_KEY.format(metric)] = lead["gain"]
    return figures


def _tables(results: Mapping[str, Any]) -> dict[str, wandb.Table]:
    """Return the result tables. A subset's name is the user's text, so it is never a key."""
    leads = [(metric, figure) for metric in HEADLINE for figure in _GAIN_FIGURES]
    columns: list[str | int] = ["subset", "method", *METRICS, "targets", *map(" ".join, leads)]
    rows = []
    for method, subsets in results["test"].items():
        for subset, figures in subsets.items():
            gains = gains_over_base(results, method, subset)
            row = [subset, method, *(figures[name] for name in (*METRICS, "targets"))]
            rows.append(row + [gains.get(metric, {}).get(key) for metric, key in leads])
    overall = [row[1:] for row in rows if row[0] == "all"]
    return {
        RESULTS_TABLE: wandb.Table(columns[1:], overall),
        SUBSETS_TABLE: wandb.Table(columns, rows),
    }


def slice_chart(kind: str, metric: str) -> tuple[str, str, dict[str, Any]]:
    """Return a slice chart's key, title and fields: a line per method, over the lower bounds."""
    title = f"{metric} by {kind.replace('_', ' ')}"
    return f"slices/{kind}/{metric}", title, {"x": "low", "y": metric, "stroke": "method"}


def _slice_charts(results: Mapping[str, Any]) -> dict[str, Any]:
    charts = {}
    for kind, slices in results["slices"].items():
        for metric in HEADLINE:
            rows = [
                [method, figures[metric], *(one[name] for name in _SLICE_FIGURES)]
                for one in slices
                for method, figures in one["methods"].items()
            ]
            table = wandb.Table(["method", metric, *_SLICE_FIGURES], rows)
            key, title, fields = slice_chart(kind, metric)
            charts[key] = wandb.plot.line(table, **fields, title=title)
    return charts
