"""Taking a folder for a run, a study or a search, without harming what is in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hgru_gym._support import files
from hgru_gym.errors import InputError, require
from hgru_gym.runs.ownership import LOG_FILES, RESULT_FILES, RUN, STAGES, own_files
from hgru_gym.runs.prepared import Prepared
from hgru_gym.runs.run import FORMAT, Run, read_manifest
from hgru_gym.runs.settings import require_same

LOCK = ".lock"
OTHER_FOLDER = "choose another --out, or pass --overwrite to replace it"
SAME_SETTINGS = f"repeat its settings, {OTHER_FOLDER}"


def free_folder(out: str | Path, marker: str = RUN) -> Path:
    """`out`, if it is new, empty, or a folder of ours of the kind that `marker` marks."""
    path = files.local_path(out)
    require(not path.is_file(), f"{path} is a file: give a folder as --out.")
    empty = all(
        file.name == files.INVENTORY or (file.name == LOCK and not file.stat().st_size)
        for file in path.glob("*")
    )
    require(
        empty or marker in own_files(path),
        f"{path} holds other files and no {marker} of hgru's: give a new or empty folder as --out.",
    )
    return path


def take(path: Path, marker: str = RUN) -> None:
    """Mark a free folder as ours. From here on, no write replaces a user's file in it."""
    path.mkdir(parents=True, exist_ok=True)
    own = own_files(path)
    if not (marker in own and (path / files.INVENTORY).exists()):
        files.add_to_inventory(path, sorted({marker, *own}))


@contextmanager
def locked(path: Path, marker: str = RUN, wait: float = 0) -> Iterator[None]:
    """Take the folder, and keep other processes out. The system frees the lock if this one dies."""
    lock = FileLock(path / LOCK)
    try:
        lock.acquire(timeout=wait)
    except Timeout:
        raise InputError(
            f"Another process is working in {path}: wait for it, or choose another folder."
        ) from None
    try:
        take(path, marker)
        files.delete_partials(path)
        yield
    finally:
        lock.release()


@contextmanager
def claimed(path: Path, prepared: Prepared, overwrite: bool = False) -> Iterator[Run]:
    """The run of `prepared` at `path`, made if need be, and locked."""
    with locked(free_folder(path)):
        # Refused now, a user's file costs neither the old run nor hours of training.
        for name in ("config.json", *LOG_FILES, *RESULT_FILES):
            files.require_unused(path / name)
        if not overwrite and (path / RUN).exists() and "log" in read_manifest(path):
            run = Run(path)
            _require_made_from(run, prepared)
        else:
            for name in STAGES:
                files.require_unused(path / f"{name}.safetensors")
            # Until it names a log, nothing takes the folder for a whole run.
            files.write_json(path / RUN, {"format": FORMAT})
            files.delete_written(path, but=RUN)
            run = Run.create(path, prepared.log, prepared.counts, prepared.settings)
        yield run


def _require_made_from(run: Run, prepared: Prepared) -> None:
    require(
        run.read_json("data.json").get("update") == prepared.counts.get("update"),
        f"{run} was made by another command, or from other weights: {OTHER_FOLDER}.",
    )
    split = run.manifest["data"].get("split")
    require(
        split == prepared.settings.split,
        f"{run} has data.split={split!r}: to go on with it, pass --data.split {split} or "
        f"--config {run.path / 'config.json'}; otherwise {OTHER_FOLDER}.",
    )
    require(
        not (run.manifest["format"] == 1 and split == "time" and prepared.log.is_forward),
        f"{run} was split by time under earlier rules: to go on with it, give its folder as the "
        f"log; otherwise {OTHER_FOLDER}.",
    )
    require_same(run.manifest, {"data": prepared.settings}, str(run), SAME_SETTINGS)
    require(
        run.holds(prepared.log),
        f"{run} was made from another log, or with other --items: {OTHER_FOLDER}.",
    )
