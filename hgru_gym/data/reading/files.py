"""From a path to the plain files that hold a table."""

import csv
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import chardet
import polars as pl
from xopen import xopen

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.reading.columns import look_alike
from hgru_gym.errors import InputError

COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst")
OTHER_ARCHIVES = (".tar", ".tgz", ".7z", ".rar")
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
BLOCK_BYTES = 1 << 17
# Hidden files, Excel's lock files, and what macOS and Spark leave behind.
HIDDEN = re.compile(r"\.|~\$|(__MACOSX|_temporary|_spark_metadata|_metadata)$")
# Markers such as _SUCCESS, and notes for people. A part may be named so too.
LIKE_A_NOTE = re.compile(r"[_~]|readme|licen[cs]e", re.IGNORECASE)
OUTPUT_MARKERS = ("run.json", "study.json", "tuning.json")


def list_parts(path: Path, scratch: Path, ledger: Ledger) -> list[Path]:
    """Return the file itself, or the files in a folder or a zip, with part 2 before part 10.

    A Delta table counts as one file.
    """
    if not path.exists():
        raise InputError(f"There is no file or folder {str(path)!r}: check the path.")
    if path.suffix.lower() == ".zip" and path.is_file():
        with zipfile.ZipFile(path) as archive:
            path = Path(tempfile.mkdtemp(dir=scratch))
            archive.extractall(path)
    if not path.is_dir():
        if content_suffix(path) in OTHER_ARCHIVES:
            raise InputError(f"{path.name!r} is an archive: unpack it, and give the log inside.")
        if path.stat().st_size:
            return [path]
        ledger.skip("empty files")
        return []
    if (path / "_delta_log").is_dir():
        return [path]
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
    return parts


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda run: run[0].zfill(20), path.name)


def content_suffix(path: Path) -> str:
    """Return the suffix that tells a file's kind: `.csv` for `log.CSV.gz`."""
    return (path.with_suffix("") if _is_compressed(path) else path).suffix.lower()


def uncompressed(path: Path, scratch: Path) -> Path:
    """Return the file itself, or an uncompressed copy in `scratch`."""
    if not _is_compressed(path):
        return path
    copy = new_file(scratch)
    with path.open("rb") as file, xopen(file, "rb", threads=0) as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    return copy


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            # Half a character at the end of a block would pass for Windows-1252.
            yield block if block.isascii() else block + file.read(4)


def first_line(path: Path) -> str:
    """Return the start of a file, which may be compressed, as text."""
    with path.open("rb") as file, xopen(file, "rb", threads=0) as source:
        return source.readline(1000).decode("utf-8-sig", "replace")


def as_utf8(path: Path, encoding: str | None, scratch: Path, ledger: Ledger) -> Path:
    """Return the text file itself if polars can scan it, else a copy in `scratch` that it can."""
    head = next(_blocks(path), b"")
    if encoding is None:
        sample = next((block for block in _blocks(path) if not block.isascii()), head)
        encoding = chardet.detect(sample, include_encodings=ENCODINGS)["encoding"]
        if encoding == "Windows-1252" and not sample.isascii():
            ledger.notice("The text is read as Windows-1252; --data.encoding names another.")
    if encoding in (None, "ascii", "utf-8") and not re.search(rb"\r[^\n]", head):
        return path
    copy = new_file(scratch)
    with path.open(encoding=encoding) as source, copy.open("w", -1, "utf-8", newline="") as target:
        shutil.copyfileobj(source, target)
    return copy


def has_irregular_quotes(path: Path, separator: str) -> bool:
    """Return whether some line is not a whole row whose quotes all enclose fields."""
    if not any(b'"' in block for block in _blocks(path)):
        return False
    mark = f"\\x{ord(separator):02x}"
    field = f'(?:"[^"]*(?:""[^"]*)*"|[^"{mark}]*)'
    is_regular = pl.col("line").str.contains(f"^{field}(?:{mark}{field})*$")
    lines = pl.scan_lines(path, glob=False)
    return not lines.select(is_regular.all()).collect(engine="streaming").item()


def with_all_fields_quoted(
    path: Path, start: int, separator: str, width: int, key: int, scratch: Path
) -> Path:
    """Return a copy of a CSV file that polars reads safely, or refuse its first broken quote.

    Polars lets a stray quote join rows, and names no line. Python's strict reader does neither.

    Args:
        path: The UTF-8 file.
        start: How many lines precede the rows. They are blank in the copy.
        separator: The character between fields.
        width: How many columns there are.
        key: The position of a column whose values look alike in every row, such as the time.
        scratch: The folder for the copy.
    """
    copy = new_file(scratch)
    with (
        path.open(encoding="utf-8", newline="\n") as source,
        copy.open("w", encoding="utf-8", newline="") as target,
    ):
        target.write("\n" * start)
        lines = islice(source, start, None)
        reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
        writer = csv.writer(target, delimiter=separator, quoting=csv.QUOTE_ALL)
        lines_read = 0
        try:
            for row in reader:
                if reader.line_num > lines_read + 1:
                    # Two stray quotes can enclose whole rows in what passes for one field.
                    one, other, *_ = (x.split(separator) for x in separator.join(row).split("\n"))
                    if min(len(one), len(other)) >= width and look_alike(one, other, key):
                        raise csv.Error
                if any(map(str.strip, row[width:])):
                    raise csv.Error
                writer.writerow(row)
                lines_read = reader.line_num
        except csv.Error:
            raise InputError(
                f"Line {start + lines_read + 1:,} has a stray quote, or more fields than the "
                "header: correct it or, if quotes are plain characters in this file, pass "
                "--data.quoted false."
            ) from None
    return copy


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSED


def new_file(scratch: Path) -> Path:
    """Return an unused path in `scratch`."""
    return Path(tempfile.mkdtemp(dir=scratch)) / "part"
