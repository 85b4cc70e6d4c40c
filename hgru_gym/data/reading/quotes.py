"""Delimited text whose quotes break the rules, written again so that no row hides in another."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import polars as pl

from hgru_gym.data.columns import look_alike
from hgru_gym.data.reading.files import blocks_of
from hgru_gym.errors import InputError

MAX_LINES_IN_A_ROW = 1000  # a quote that is still open after so many is a stray one
# What may stand between a field's quotes, and an escape in it: the standard's, then MySQL's.
DIALECTS = (
    (r'(?:[^"]|"")*+', re.compile(r'"(")')),
    (r'(?:[^"\\]|\\.)*+', re.compile(r'\\(["\\])')),
)


@dataclass(frozen=True)
class Quoting:
    """The rows of a table `width` columns wide. Those in `used` are read, and `key` has times."""

    separator: str
    width: int
    used: Collection[int]
    key: int

    def is_regular(self, path: Path, start: int) -> bool:
        """Whether each line from `start` on is a whole row with standard quotes, or with none."""
        if not any(b'"' in block for block in blocks_of(path)):
            return True
        lines = pl.scan_lines(path, glob=False).slice(start)
        is_row = pl.col("line").str.contains(self._regular.pattern)
        return bool(lines.select(is_row.all()).collect(engine="streaming").item())

    def rewrite(self, path: Path, start: int, copy: Path) -> tuple[int, int]:
        """Copy the lines from `start` on with standard quotes. Returns the rows and the lines."""
        rows = 0
        with (
            path.open(encoding="utf-8", newline="\n") as source,
            copy.open("w", encoding="utf-8", newline="") as target,
        ):
            writer = csv.writer(target, delimiter=self.separator, quoting=csv.QUOTE_ALL)
            lines, ahead, number = islice(source, start, None), deque[str](), start
            while line := ahead.popleft() if ahead else next(lines, ""):
                rows, number = rows + 1, number + 1
                if '"' not in line or self._regular.match(line.rstrip("\r\n")):
                    target.write(line)
                    continue
                fields = self._split(line)
                if fields is None and (joined := self._split_lines(line, lines, ahead)):
                    fields, taken = joined
                    number += taken
                writer.writerow(fields or self._split_leniently(line, number))
        return rows, number - start

    @cached_property
    def _regular(self) -> re.Pattern[str]:
        mark = f"\\x{ord(self.separator):02x}"
        field = f'(?:"[^"]*(?:""[^"]*)*"|[^"{mark}]*)'
        return re.compile(f"^{field}(?:{mark}{field})*$")

    @cached_property
    def _fields(self) -> list[re.Pattern[str]]:
        """For each dialect, a separator and then a quoted field, or else a plain one."""
        mark = re.escape(self.separator)
        pad = "" if self.separator == " " else " *"
        return [
            re.compile(f'{mark}(?:{pad}"({inside})"{pad}(?={mark}|\\Z)|([^{mark}]*))', re.DOTALL)
            for inside, _ in DIALECTS
        ]

    def _readings(self, text: str) -> Iterator[tuple[list[str], list[int]]]:
        """In each dialect: the fields, and which of them open a quote or a line in error."""
        for field, (_, escape) in zip(self._fields, DIALECTS, strict=True):
            found = field.findall(self.separator + text.rstrip("\r\n"))
            broken = [at for at, (_, plain) in enumerate(found) if re.search('^ *"|\n', plain)]
            yield [plain or escape.sub(r"\1", quoted) for quoted, plain in found], broken

    def _split(self, text: str) -> list[str] | None:
        """The fields, if `text` is one row in some dialect."""
        for fields, broken in self._readings(text):
            if not broken and not any(map(str.strip, fields[self.width :])):
                return fields
        return None

    def _split_lines(
        self, first: str, lines: Iterator[str], ahead: deque[str]
    ) -> tuple[list[str], int] | None:
        """The fields of a row with quoted line breaks, and how many more lines it takes.

        Lines that were looked at and not taken are left in `ahead`.
        """
        alone, _ = next(self._readings(first))
        taken: list[str] = []
        while line := ahead.popleft() if ahead else next(lines, ""):
            taken.append(line)
            cells, _ = next(self._readings(line))
            if min(len(alone), len(cells)) >= self.width and look_alike(alone, cells, self.key):
                break  # both are rows in their own right
            if '"' in line and (fields := self._split(first + "".join(taken))):
                return fields, len(taken)
            if len(taken) > MAX_LINES_IN_A_ROW:
                break
        ahead.extendleft(reversed(taken))
        return None

    def _split_leniently(self, line: str, number: int) -> list[str]:
        """The fields, with stray quotes as plain characters where that changes nothing we read."""
        fields, broken = next(self._readings(line))
        is_whole = len(fields) >= self.width and not any(map(str.strip, fields[self.width :]))
        if not is_whole or set(broken) & set(self.used):
            raise InputError(
                f"Line {number:,} has a stray quote, or more fields than the header: correct it "
                "or, if quotes are plain characters in this log, pass --data.quoted false."
            )
        return fields
