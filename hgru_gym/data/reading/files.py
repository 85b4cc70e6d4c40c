"""From a path to the plain files that hold a log."""

import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import chardet
import numpy as np
import polars as pl
from xopen import xopen

from hgru_gym.data.ledger import Ledger
from hgru_gym.errors import InputError

COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst")
OTHER_ARCHIVES = (".tar", ".tgz", ".7z", ".rar")
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
BLOCK_BYTES = 1 << 17
# Hidden files, Excel's lock files, and what macOS and Spark leave behind.
HIDDEN = re.compile(r"\.|~\$|(__MACOSX|_temporary|_spark_metadata|_delta_log|_metadata)$")
# Markers such as _SUCCESS, and notes for people. A part may be named so too.
LIKE_A_NOTE = re.compile(r"[_~]|readme|licen[cs]e", re.IGNORECASE)
OUTPUT_MARKERS = ("run.json", "study.json", "tuning.json")


def list_parts(path: Path, scratch: Path, ledger: Ledger) -> list[Path]:
    """The file itself, or the files in a folder or a zip archive, with part 2 before part 10."""
    if not path.exists():
        raise InputError(f"There is no file or folder {str(path)!r}: check the path.")
    if path.suffix.lower() == ".zip" and path.is_file():
        with zipfile.ZipFile(path) as archive:
            path = Path(tempfile.mkdtemp(dir=scratch))
            archive.extractall(path)
    if not path.is_dir():
        if content_suffix(path) in OTHER_ARCHIVES:
            raise InputError(f"{path.name!r} is an archive: unpack it, and give the log inside.")
        ledger.skip("empty files", int(not path.stat().st_size))
        return [path] if path.stat().st_size else []
    parts = []
    for child in sorted(path.iterdir(), key=_natural_order):
        if HIDDEN.match(child.name):
            ledger.skip("hidden and temporary files or folders")
        elif any((child / marker).is_file() for marker in OUTPUT_MARKERS):
            ledger.skip("folders that hold a run, a study or a tuning")
        elif child.is_symlink() and path.resolve().is_relative_to(child.resolve()):
            ledger.skip("links to a folder that is being read")
        else:
            parts += list_parts(child, scratch, ledger)
    if current := _delta_files(path):
        ledger.skip("files of a Delta table's older versions", len(set(parts) - set(current)))
        return [part for file in current for part in list_parts(file, scratch, ledger)]
    return parts


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda run: run[0].zfill(20), path.name)


def _delta_files(table: Path) -> list[Path]:
    """The files of a Delta Lake table's latest version, in the order they were added."""
    files: dict[Path, bool] = {}
    for action in _delta_actions(table / "_delta_log"):
        if removed := action.get("remove"):
            files.pop(table / unquote(removed["path"]), None)
        if added := action.get("add"):
            files[table / unquote(added["path"])] = bool(added.get("deletionVector"))
    if any(files.values()):
        raise InputError(
            f"The Delta table {table.name!r} marks deleted rows in deletion vectors: "
            "export it as Parquet, or pass `polars.scan_delta(...)` from Python."
        )
    return list(files)


def _delta_actions(folder: Path) -> Iterator[dict]:
    """The last checkpoint's actions, and then those of each later commit."""
    checkpoints = sorted(folder.glob("*.checkpoint*.parquet"))
    version = checkpoints[-1].name.split(".")[0] if checkpoints else ""
    for file in checkpoints:
        if file.name.startswith(version):
            yield from pl.read_parquet(file, columns=["add"], glob=False).iter_rows(named=True)
    for file in sorted(folder.glob("*.json")):
        if file.stem.isdecimal() and file.stem > version:
            actions = map(json.loads, filter(bytes.strip, file.read_bytes().splitlines()))
            # A commit that removes a file and adds it again keeps it.
            yield from sorted(actions, key=lambda action: "add" in action)


def content_suffix(path: Path) -> str:
    """The suffix that tells a file's kind: `.csv` for `log.CSV.gz`."""
    return (path.with_suffix("") if _is_compressed(path) else path).suffix.lower()


def uncompressed(path: Path, scratch: Path) -> Path:
    """The file itself, or an uncompressed copy in `scratch`."""
    if not _is_compressed(path):
        return path
    copy = new_file(scratch)
    with path.open("rb") as file, xopen(file, "rb", threads=0) as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target, BLOCK_BYTES)
    return copy


def blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, BLOCK_BYTES), b"")


def survey(path: Path) -> tuple[int, bool]:
    """How many lines a text file has, and whether it has a quote, in one pass."""
    lines, has_quotes, block = 0, False, b"\n"
    for block in blocks_of(path):
        lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        has_quotes = has_quotes or b'"' in block
    return lines + (not block.endswith(b"\n")), has_quotes


def as_utf8(path: Path, encoding: str | None, scratch: Path, ledger: Ledger) -> Path:
    """The text file itself if polars can scan it, else a copy in `scratch` that it can."""
    head = next(blocks_of(path), b"")
    if encoding is None:
        sample = next((block for block in blocks_of(path) if not block.isascii()), head)
        encoding = chardet.detect(sample, include_encodings=ENCODINGS)["encoding"]
        if encoding == "Windows-1252" and not sample.isascii():
            ledger.notice("The text is read as Windows-1252; --data.encoding names another.")
    if encoding in (None, "ascii", "utf-8") and not re.search(rb"\r[^\n]", head):
        return path
    copy = new_file(scratch)
    with path.open(encoding=encoding) as source, copy.open("w", -1, "utf-8", newline="") as target:
        shutil.copyfileobj(source, target, BLOCK_BYTES)
    return copy


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSED


def new_file(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch)) / "part"
