"""Which of a folder's files are ours. Without an inventory, their names and contents tell."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from hgru_gym._support.files import INVENTORY, read_inventory

# The file that marks each kind of folder.
RUN, STUDY, TUNING = "run.json", "study.json", "tuning.json"
SIMULATION = "simulation.json"
LOG_FILES = ("log.safetensors", "ids.json", "data.json")
RESULT_FILES = ("results.json", "ranks.parquet", "report.html")
# What Lightning writes for a stage, in `logs/NAME/version_N`.
LOGGER_FILES = ("hparams.yaml", "metrics.csv", "config.yaml")
# What every `hgru run` trains.
STAGES = ("models/environment", "models/hgru4rec", "agents/agent")
_SETTINGS_KEYS = {"seed", "data", "model", "agent"}


def own_files(folder: Path) -> set[str]:
    """Their paths within `folder`. Some may not exist."""
    if (folder / INVENTORY).is_file():
        return read_inventory(folder)
    found = [*_of_run(folder), *_of_study(folder), *_of_tuning(folder)]
    return {file.relative_to(folder).as_posix() for file in found}


def _is_run(folder: Path) -> bool:
    manifest = _json(folder / RUN)
    names_a_log = re.fullmatch("[0-9a-f]{64}", str(manifest.get("log"))) and "data" in manifest
    # A manifest that is damaged or unfinished still has the log beside it.
    return bool(names_a_log) or "session_splits" in _header(folder / LOG_FILES[0])[0]


def _of_run(folder: Path) -> Iterator[Path]:
    if not ((folder / RUN).is_file() and _is_run(folder)):
        return
    yield from (folder / name for name in (RUN, *LOG_FILES))
    if set(_json(folder / "config.json")) >= _SETTINGS_KEYS:
        yield folder / "config.json"
    if ranks := [file for file in folder.glob("ranks/*") if "sources" in _header(file)[1]]:
        yield from (*ranks, *(folder / name for name in RESULT_FILES))
    yield from (file for file in folder.glob("states/*") if "sources" in _header(file)[1])
    yield from (file for file in folder.glob("users/*") if "repeats" in _header(file)[1])
    if {"simulated", "models"} <= set(_json(folder / SIMULATION)):
        yield folder / SIMULATION
    logged = {
        file.parents[1].name
        for file in folder.glob("logs/*/version_*/hparams.yaml")
        if re.search(rb"^seed: \d+$.*^stage: ", file.read_bytes(), re.MULTILINE | re.DOTALL)
    }
    for name in logged:
        yield from (folder / f"checkpoints/{kind}-{name}.ckpt" for kind in ("models", "agents"))
        for pattern in (*LOGGER_FILES, "checkpoints/epoch=*-step=*.ckpt"):
            yield from (folder / "logs" / name).glob(f"version_*/{pattern}")
    weights = [*folder.glob("models/*.safetensors"), *folder.glob("agents/*.safetensors")]
    digests = {file: _header(file)[1].get("digest") for file in weights}
    counts = Counter(digests.values())
    for file, digest in digests.items():
        usual = f"{file.parent.name}/{file.stem}" in STAGES
        # Weights that no stage logged, and that another file holds too, are a user's backup.
        if file.stem in logged or (digest and (usual or counts[digest] == 1)):
            yield file


def _of_study(folder: Path) -> Iterator[Path]:
    if "by_seed" in _json(folder / STUDY):
        yield from (folder / STUDY, folder / "report.html")
    elif not (folder / STUDY).exists() and any(map(_is_run, folder.glob("seed-*"))):
        yield folder / STUDY


def _of_tuning(folder: Path) -> Iterator[Path]:
    if _json(folder / TUNING) != {"format": 1}:
        return
    only_begun = {file.name for file in folder.iterdir()} <= {TUNING, ".lock", "optuna.db"}
    if only_begun or any(map(_is_run, folder.glob("runs/*"))):
        yield from (folder / TUNING, folder / "optuna.db")
        yield from (one for one in folder.glob("best-*.json") if set(_json(one)) >= _SETTINGS_KEYS)


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _header(file: Path) -> tuple[list[str], dict[str, Any]]:
    """A safetensors file's keys and facts. Any other file has none."""
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            return stored.keys(), dict(json.loads((stored.metadata() or {}).get("facts", "{}")))
    except (OSError, ValueError, TypeError, safetensors.SafetensorError):
        return [], {}
