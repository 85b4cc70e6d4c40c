"""Atomic writes, and the inventory that tells hgru's files from the user's.

The folder of a run, a study or a search has an inventory of the files that hgru wrote for it.
Only those are ever replaced or deleted. A file that the user asked for by its path, such as saved
events, is theirs wherever it is written.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hgru_gym.errors import require

INVENTORY = ".hgru-files"
# Every write enters these names in the folder's inventory.
RESERVED_NAMES = (
    *("run.json", "log.safetensors", "ids.json", "data.json", "config.json"),
    *("results.json", "ranks.parquet", "report.html", "simulation.json"),
    *("study.json", "tuning.json"),
)
# These are entered only by `reserve`.
_OTHER_NAMES = re.compile(
    r"""optuna\.db | best-[^/\\]+\.json
    | (models|agents|ranks|states|users)/[^/\\]+\.safetensors
    | checkpoints/(models|agents)-[^/\\]+\.ckpt
    | logs/[^/\\]+/version_\d+/(hparams\.yaml|config\.yaml|metrics\.csv|checkpoints/[^/\\]+\.ckpt)
    """,
    re.VERBOSE,
)
# One slash is enough, as `Path` drops the second.
_REMOTE_URL = re.compile(r"(?!file:/)[a-zA-Z][\w+.-]+:(/|:)")
_FILE_URL = re.compile("file:(//(localhost)?)?(?P<path>/.*)")


def is_remote(path: str | Path) -> bool:
    """Return whether `path` is a URL other than `file://`."""
    return bool(_REMOTE_URL.match(str(path)))


def local_path(path: str | Path) -> Path:
    """Return the place on this machine that a user's path or `file://` URL names."""
    require(not is_remote(path), f"{path} is a URL: use a folder on this machine, and copy it.")
    if url := _FILE_URL.match(str(path)):
        from urllib.request import url2pathname  # slow to import

        path = url2pathname(url["path"])
    return Path(path).expanduser()


def read_inventory(folder: Path) -> set[str]:
    """Return the inventory's entries, apart from any with a name that hgru never chooses."""
    names = (folder / INVENTORY).read_text(encoding="utf-8").splitlines()
    return set(filter(_is_own_name, names))


def add_to_inventory(folder: Path, names: Iterable[str]) -> None:
    """Enter `names` in the folder's inventory, which is created if need be."""
    with (folder / INVENTORY).open("a", encoding="utf-8") as inventory:
        inventory.writelines(f"{name}\n" for name in names)


def require_unused(path: Path) -> tuple[Path, str] | None:
    """Refuse a user's file at `path`. Return (folder, name) if an inventory has yet to list it."""
    path = Path(os.path.normpath(path.absolute()))
    folder = next((parent for parent in path.parents if (parent / INVENTORY).is_file()), None)
    if folder is None:
        return None
    name = path.relative_to(folder).as_posix()
    if not _is_own_name(name) or name in read_inventory(folder):
        return None
    require(
        not os.path.lexists(path),
        f"{path} was not written by hgru, and would be replaced: move it, and repeat the command.",
    )
    return folder, name


def reserve(path: Path) -> None:
    """Enter a file in its inventory. Do so before writing it, so that a kill leaves no stray."""
    if entry := require_unused(path):
        folder, name = entry
        add_to_inventory(folder, [name])


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` once the block has succeeded."""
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
    """Write a file atomically. It is the user's, unless its name is reserved or `reserve`d."""
    path = local_path(path)
    if path.name in RESERVED_NAMES:
        reserve(path)
    with atomic_write(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    """Write strict JSON through `write_bytes`."""
    write_bytes(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def _is_own_name(name: str) -> bool:
    return name in RESERVED_NAMES or bool(_OTHER_NAMES.fullmatch(name))
