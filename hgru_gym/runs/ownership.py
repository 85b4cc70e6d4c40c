"""Which files in the folder of a run, a study or a search are hgru's."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import safetensors

from hgru_gym._support.files import INVENTORY, RESERVED_NAMES, read_inventory
from hgru_gym.runs.methods import AGENT, FLAT_CHOOSER, MODELS, SECOND_USER

# The file that marks each kind of folder.
RUN = "run.json"
STUDY = "study.json"
TUNING = "tuning.json"

SIMULATION = "simulation.json"
RESULT_FILES = ("results.json", "ranks.parquet", "report.html")
# What Lightning writes for a stage, in `logs/NAME/version_N`.
LOGGER_FILES = ("hparams.yaml", "metrics.csv", "config.yaml")
# What every `hgru run` trains.
STAGES = ("models/environment", "models/hgru4rec", "agents/agent")
_BUILT_IN_STAGES = {*MODELS, AGENT, FLAT_CHOOSER, SECOND_USER}


def own_files(folder: Path) -> set[str]:
    """Return the relative paths of hgru's files in `folder`. Some may not exist.

    A folder of format 1, or a copy without hidden files, has no inventory. Its files are then
    recognised by their names.
    """
    if (folder / INVENTORY).is_file():
        # An older inventory may list weights that the user wrote with `save_backbone`.
        return {
            name
            for name in read_inventory(folder)
            if not (name.startswith("models/") and "item_ids" in _metadata(folder / name))
        }
    if _is_run(folder):
        return {file.relative_to(folder).as_posix() for file in _run_files(folder)}
    if any(map(_is_run, folder.glob("seed-*"))):
        return {STUDY, "report.html"}
    if (folder / TUNING).exists() and any(map(_is_run, folder.glob("runs/*"))):
        return {TUNING, "optuna.db", *(file.name for file in folder.glob("best-*.json"))}
    return set()


def _run_files(folder: Path) -> Iterator[Path]:
    """Yield the files of a run that has no inventory."""
    used = {file.name for file in folder.glob("logs/*")}
    for kind in ("ranks", "states", "users"):
        for file in folder.glob(f"{kind}/*.safetensors"):
            if "facts" in _metadata(file):
                used.update(file.stem.split("+"))
                yield file
    # Weights under another name are a user's backup, unless the run logged or scored them.
    weights = {file.stem for file in folder.glob("*/*.safetensors")}
    patterns = [*RESERVED_NAMES, "checkpoints/models-*.ckpt", "checkpoints/agents-*.ckpt"]
    for stage in _BUILT_IN_STAGES | (used & weights):
        patterns += [f"{kind}/{stage}.safetensors" for kind in ("models", "agents")]
        for name in (*LOGGER_FILES, "checkpoints/epoch=*-step=*.ckpt"):
            patterns.append(f"logs/{stage}/version_*/{name}")
    for pattern in patterns:
        yield from folder.glob(pattern)


def _is_run(folder: Path) -> bool:
    """Return whether `folder` has a manifest that names a log by its SHA-256 digest."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        return bool(re.fullmatch("[0-9a-f]{64}", json.loads((folder / RUN).read_bytes())["log"]))
    return False


def _metadata(file: Path) -> dict[str, str]:
    """Return a safetensors file's metadata, or {} for any other file."""
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            return stored.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}
