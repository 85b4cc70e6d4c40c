"""From a path to the plain files that hold a log."""

import io
import re
import shutil
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import chardet
from xopen import xopen

from hgru_gym.data.ledger import Ledger
from hgru_gym.errors import InputError

COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst")
OTHER_ARCHIVES = (".tar", ".tgz", ".7z", ".rar")
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
BLOCK_BYTES = 1 << 17
# Hidden files, markers such as _SUCCESS, Excel's lock files, and notes for people.
NOT_A_PART = re.compile(r"[._~]|readme|licen[cs]e", re.IGNORECASE)


def list_parts(path: Path, scratch: Path) -> list[Path]:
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
        return [path] if path.stat().st_size else []
    children = [child for child in path.iterdir() if not NOT_A_PART.match(child.name)]
    children.sort(key=lambda child: re.sub(r"\d+", lambda run: run[0].zfill(20), child.name))
    return [part for child in children for part in list_parts(child, scratch)]


def content_suffix(path: Path) -> str:
    """The suffix that tells a file's kind: `.csv` for `log.CSV.gz`."""
    return (path.with_suffix("") if _is_compressed(path) else path).suffix.lower()


def uncompressed(path: Path, scratch: Path) -> Path:
    """The file itself, or an uncompressed copy in `scratch`."""
    if not _is_compressed(path):
        return path
    copy = _new_file(scratch)
    with path.open("rb") as file, xopen(file, "rb", threads=0) as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target, BLOCK_BYTES)
    return copy


def as_utf8(path: Path, encoding: str | None, scratch: Path, ledger: Ledger) -> Path:
    """The text file itself if polars can scan it, else a copy in `scratch` that it can."""
    with path.open("rb") as file:
        blocks = iter(partial(file.read, BLOCK_BYTES), b"")
        head = file.peek()
        if encoding is None:
            # ASCII says nothing of the encoding, and the first accent may come late.
            sample = next((block for block in blocks if not block.isascii()), head)
            encoding = chardet.detect(sample, include_encodings=ENCODINGS)["encoding"] or "utf-8"
            if encoding == "Windows-1252":
                ledger.notice("The text is read as Windows-1252; --data.encoding names another.")
        if encoding == "utf-8" and b"\n" in head:
            return path
        file.seek(0)
        copy = _new_file(scratch)
        with copy.open("w", encoding="utf-8", newline="\n") as target:
            shutil.copyfileobj(io.TextIOWrapper(file, encoding), target, BLOCK_BYTES)
        return copy


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSED


def _new_file(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch)) / "part"
