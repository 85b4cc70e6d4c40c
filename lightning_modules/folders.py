"""Taking a folder for a run, without harming what is in it."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hgru_gym._support.files import write_json
from hgru_gym.agent.settings import SPEED_ONLY
from hgru_gym.data.log import Log
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError, require
from hgru_gym.runs import FORMAT, Run, log_digest, read_manifest

_LOCK = ".lock"
_RESULTS = (
    *("config.json", "results.json", "ranks.parquet", "report.html"),
    *("ranks/*.safetensors", "agents/*.safetensors", "models/*.safetensors"),
    *("checkpoints/*.ckpt", "logs/*/version_*"),
)
_WAY_OUT = "choose another --out, or pass --overwrite to replace it"


@dataclass(frozen=True)
class Prepared:
    log: Log
    counts: dict[str, Any]
    settings: DataSettings

    @classmethod
    def of(cls, source: Any, settings: DataSettings) -> "Prepared":
        """From a log, a frame, a run folder's own log, or None for the synthetic demo."""
        if isinstance(source, str | Path) and Path(source, "run.json").expanduser().is_file():
            run = Run(source)
            stored = DataSettings(**run.manifest["data"])
            require(
                settings in (stored, DataSettings()),
                f"{source} was prepared with other data settings: give the log itself instead.",
            )
            return cls(run.log, run.read_json("data.json"), stored)
        from hgru_gym.data.demo import demo_log
        from hgru_gym.data.prepare import prepare

        log, counts = prepare(demo_log() if source is None else source, settings)
        return cls(log, {**counts, "synthetic": source is None}, settings)

    def describe(self) -> str:
        """The counts after each step, and the notices."""
        columns, steps = ("users", "items", "sessions", "events"), self.counts["steps"]
        title = "Synthetic demo log" if self.counts["synthetic"] else "Log"
        width = max(len(title), *(len(step["step"]) for step in steps))
        lines = [f"{title:<{width}}" + "".join(f"{column:>12}" for column in columns)]
        for step in steps:
            cells = ("" if step[column] is None else f"{step[column]:,}" for column in columns)
            lines.append(f"{step['step']:<{width}}" + "".join(f"{cell:>12}" for cell in cells))
        return "\n".join([*lines, *(f"Notice: {notice}" for notice in self.counts["notices"])])


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes out of the folder. The system frees the lock if this one dies."""
    lock = FileLock(path / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another process is working in {path}: wait for it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def require_free(path: Path, marker: str = "run.json") -> None:
    """Refuse anything but a new folder, an empty one, or one that holds our `marker` file."""
    require(not path.is_file(), f"{path} is a file: give a folder as --out.")
    contents = [file for file in path.glob("*") if file.name != _LOCK and file.suffix != ".partial"]
    require(
        not contents or (path / marker).is_file(),
        f"{path} holds other files and no {marker}: give a new or empty folder as --out.",
    )


@contextmanager
def claimed(path: Path, prepared: Prepared, overwrite: bool = False) -> Iterator[Run]:
    """The run of `prepared` at `path`, made if need be, and locked."""
    require_free(path)
    path.mkdir(parents=True, exist_ok=True)
    with locked(path):
        # A run that is to be replaced may have a damaged manifest; its log shows that it is ours.
        replaced = overwrite and (path / "log.safetensors").exists()
        manifest = read_manifest(path) if (path / "run.json").exists() and not replaced else {}
        for leftover in path.rglob(".*.partial"):
            leftover.unlink()
        if "log" in manifest and not overwrite:
            run = Run(path)
            require_same(path, run.manifest["data"], asdict(prepared.settings), "data.")
            require(
                run.manifest["log"] == log_digest(prepared.log),
                f"The run in {path} was made from another log: {_WAY_OUT}.",
            )
        else:
            # Until it names a log, the manifest only marks the folder as ours.
            write_json(path / "run.json", {"format": FORMAT})
            for old in [found for pattern in _RESULTS for found in path.glob(pattern)]:
                shutil.rmtree(old) if old.is_dir() else old.unlink()
            run = Run.create(path, prepared.log, prepared.counts, prepared.settings)
        yield run


def require_same(
    path: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any], prefix: str = ""
) -> None:
    """Refuse settings other than the `stored` ones, and name the first that differs."""
    for key, value in json.loads(json.dumps(wanted)).items():
        if isinstance(value, dict):
            require_same(path, stored.get(key, {}), value, f"{prefix}{key}.")
        elif key not in SPEED_ONLY:
            require(
                stored.get(key) == value,
                f"The run in {path} has {prefix}{key}={stored.get(key)!r}, not {value!r}: "
                f"repeat its settings, {_WAY_OUT}.",
            )
