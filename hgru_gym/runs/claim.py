"""Taking a folder for a run, a study or a search, without harming the user's files in it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

from filelock import FileLock, Timeout

from hgru_gym._support import files
from hgru_gym.errors import InputError, require
from hgru_gym.runs.ownership import RESULT_FILES, RUN, STAGES, own_files
from hgru_gym.runs.prepared import Prepared
from hgru_gym.runs.run import Run, read_manifest
from hgru_gym.runs.settings import require_same
from hgru_gym.runs.upgrade import FORMAT

LOCK = ".lock"
OTHER_FOLDER = "choose another --out, or pass --overwrite to replace it"
SAME_SETTINGS = f"repeat its settings, {OTHER_FOLDER}"


def free_folder(out: str | Path, marker: str = RUN) -> Path:
    """Return `out` as a path, if it is new, is empty or holds hgru's `marker` file."""
    path = files.local_path(out)
    require(not path.is_file(), f"{path} is a file: give a folder as --out.")
    is_empty = all(
        file.name == files.INVENTORY or (file.name == LOCK and not file.stat().st_size)
        for file in path.glob("*")
    )
    require(
        is_empty or marker in own_files(path),
        f"{path} holds other files and no {marker} of hgru's: give a new or empty folder as --out.",
    )
    return path


def start_inventory(path: Path, marker: str = RUN) -> None:
    """Give a free folder an inventory, after which no write replaces a user's file in it."""
    path.mkdir(parents=True, exist_ok=True)
    own = own_files(path)
    if not (marker in own and (path / files.INVENTORY).exists()):
        files.add_to_inventory(path, sorted({marker, *own}))


@contextmanager
def locked(path: Path, marker: str = RUN, wait: float = 0) -> Iterator[None]:
    """Keep other processes out of the folder. The system frees the lock if this one dies."""
    try:
        lock = FileLock(path / LOCK).acquire(timeout=wait)
    except Timeout:
        raise InputError(
            f"Another process is working in {path}: wait for it, or choose another folder."
        ) from None
    with lock:
        start_inventory(path, marker)
        for file in map(path.joinpath, own_files(path)):
            for killed_write in file.parent.glob(f".{escape(file.name)}.[0-9]*.partial"):
                killed_write.unlink()
        yield


@contextmanager
def claimed(path: Path, prepared: Prepared, overwrite: bool = False) -> Iterator[Run]:
    """Yield the locked run of `prepared` at `path`, which is created or replaced if need be."""
    with locked(free_folder(path)):
        # Refused now, a user's file costs neither the old run nor hours of training.
        for name in ("config.json", *RESULT_FILES):
            files.require_unused(path / name)
        if not overwrite and (path / RUN).exists() and "log" in read_manifest(path):
            run = Run(path)
            _require_made_from(run, prepared)
        else:
            for name in STAGES:
                files.require_unused(path / f"{name}.safetensors")
            _clear(path)
            run = Run.create(path, prepared.log, prepared.counts, prepared.settings)
        del prepared  # the run reads its own copy of the log
        yield run


def _clear(path: Path) -> None:
    """Delete a run's own files, and the folders that this empties."""
    # Until the manifest names a log, nothing takes the folder for a whole run.
    files.write_json(path / RUN, {"format": FORMAT})
    for name in own_files(path) - {RUN}:
        if not (path / name).is_dir():
            (path / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (path / parent).rmdir()
    files.write_bytes(path / files.INVENTORY, f"{RUN}\n".encode())


def _require_made_from(run: Run, prepared: Prepared) -> None:
    """Refuse to resume a run with another log or other data settings."""
    require(
        run.read_json("data.json").get("update") == prepared.counts.get("update"),
        f"{run} was made by another command, or from other weights: {OTHER_FOLDER}.",
    )
    split = run.manifest["data"].get("split")
    require(
        split == prepared.settings.split,
        f"{run} has data.split={split!r}: to resume it, pass --data.split {split} or "
        f"--config {run.path / 'config.json'}; otherwise {OTHER_FOLDER}.",
    )
    require_same(run.manifest, {"data": prepared.settings}, str(run), SAME_SETTINGS)
    require(
        run.holds(prepared.log),
        f"{run} was made from another log, with other --items, or under an earlier release's "
        f"rules: to resume it, give its folder as the log; otherwise {OTHER_FOLDER}.",
    )
