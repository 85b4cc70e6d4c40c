"""Writes that leave either the old file or the whole new one, and never replace a user's.

A folder of ours has an inventory of the files written under it. Any other is the user's.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hgru_gym.errors import require

INVENTORY = ".hgru-files"
_PARTIAL = re.compile(r"\.(.+)\.\d+\.partial")
# One slash is enough, as `Path` drops the second.
_URL = re.compile(r"[a-zA-Z][\w+.-]+:(/|:)")


def is_remote(path: str | Path) -> bool:
    return _URL.match(str(path)) is not None and not str(path).startswith("file:/")


def local_path(path: str | Path) -> Path:
    """The place on this machine that a user's path or `file://` URL names."""
    require(not is_remote(path), f"{path} is a URL: use a folder on this machine, and copy it.")
    return Path(re.sub("^file:(//(localhost)?)?(?=/)", "", str(path), count=1)).expanduser()


def read_inventory(folder: Path) -> set[str]:
    names = (folder / INVENTORY).read_text(encoding="utf-8").splitlines()
    # Whatever an inventory says, nothing outside its folder is ours.
    return {
        name for name in names if name and not Path(name).anchor and ".." not in Path(name).parts
    }


def add_to_inventory(folder: Path, names: Iterable[str]) -> None:
    with (folder / INVENTORY).open("a", encoding="utf-8") as inventory:
        inventory.write("".join(f"{name}\n" for name in names))


def require_unused(path: Path) -> tuple[Path, str] | None:
    """Refuse a user's file. For a file yet to be entered, returns its folder and its name there."""
    path = Path(os.path.normpath(path.absolute()))
    folder = next((parent for parent in path.parents if (parent / INVENTORY).is_file()), None)
    if folder is None or (name := path.relative_to(folder).as_posix()) in read_inventory(folder):
        return None
    require(
        not os.path.lexists(path),
        f"{path} was not written by hgru, and would be replaced: move it, and repeat the command.",
    )
    return folder, name


def reserve(path: Path) -> None:
    """Enter a file before it is written, so that a kill leaves none unaccounted for."""
    if entry := require_unused(path):
        add_to_inventory(entry[0], [entry[1]])


def delete_partials(folder: Path) -> None:
    """Delete what killed writes left beside the inventory's files."""
    files = {folder / name for name in read_inventory(folder)}
    for parent in {file.parent for file in files}:
        for partial in parent.glob(".*.partial"):
            if (match := _PARTIAL.fullmatch(partial.name)) and parent / match[1] in files:
                partial.unlink()


def delete_written(folder: Path, but: str) -> None:
    """Delete the inventory's files, all `but` one, and the folders that this empties."""
    for name in read_inventory(folder) - {but}:
        if not (folder / name).is_dir():
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()
    write_bytes(folder / INVENTORY, f"{but}\n".encode())


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a path to write to. Only once that has worked does it replace `path`."""
    path = local_path(path)
    if path.name != INVENTORY:
        reserve(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())
