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
                fields, taken = self._read_row(line, lines, ahead)
                writer.writerow(fields or self._split_leniently(line, number))
                number += taken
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

    def _split(self, text: str, dialect: int = 0) -> tuple[list[str], list[int]]:
        """The fields, and which of them open a quote or a line in error."""
        found = self._fields[dialect].findall(self.separator + text.rstrip("\r\n"))
        broken = [at for at, (_, plain) in enumerate(found) if re.search('^ *"|\n', plain)]
        _, escape = DIALECTS[dialect]
        return [plain or escape.sub(r"\1", quoted) for quoted, plain in found], broken

    def _overflows(self, fields: list[str]) -> bool:
        return any(map(str.strip, fields[self.width :]))

    def _are_both_rows(self, first: str, line: str) -> bool:
        (one, _), (other, _) = self._split(first), self._split(line)
        return min(len(one), len(other)) >= self.width and look_alike(one, other, self.key)

    def _read_row(
        self, first: str, lines: Iterator[str], ahead: deque[str]
    ) -> tuple[list[str] | None, int]:
        """The row that `first` starts in some dialect, and how many more lines it takes.

        Lines that were looked at and not taken are left in `ahead`.
        """
        for dialect in range(len(DIALECTS)):
            taken, line = list[str](), first
            while line and len(taken) < MAX_LINES_IN_A_ROW:
                if '"' in line:
                    text = first + "".join(taken)
                    fields, broken = self._split(text, dialect)
                    if not broken and not self._overflows(fields):
                        return fields, len(taken)
                    if self._split(text + '"', dialect)[1]:
                        break  # no later quote can mend it
                taken.append(line := ahead.popleft() if ahead else next(lines, ""))
                if self._are_both_rows(first, line):
                    break
            ahead.extendleft(reversed(taken))
        return None, 0

    def _split_leniently(self, line: str, number: int) -> list[str]:
        """The fields, with stray quotes as plain characters where that changes nothing we read."""
        fields, broken = self._split(line)
        is_whole = len(fields) >= self.width and not self._overflows(fields)
        if not is_whole or set(broken) & set(self.used):
            raise InputError(
                f"Line {number:,} has a stray quote, or more fields than the header: correct it "
                "or, if quotes are plain characters in this log, pass --data.quoted false."
            )
        return fields
