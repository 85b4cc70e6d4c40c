"""Which row of a table is its header, and which column holds the user, the item and so on."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

REQUIRED = ("user", "item", "time")


def _names(stems: str, suffixes: str = "id - no code key") -> list[str]:
    return [stem + suffix.strip("-") for suffix in suffixes.split() for stem in stems.split()]


_ACTS = "event action visit click order invoice purchase transaction interaction behavior log"
_DATES = list(
    dict.fromkeys(["date", "eventdate", "invoicedate", *_names(_ACTS, "date"), "day", "dt"])
)
# By role, best first, as `_plain` spells them.
USUAL_NAMES = {
    "user": [
        *_names("user customer visitor client member account"),
        *("uid", "username", "userpseudoid"),
        *_names("person buyer shopper listener reader viewer player cust"),
    ],
    "item": [
        *_names("item product track song movie article video book content"),
        *("sku", "stockcode", "asin", "iid"),
        *_names("sku goods listing news game isbn"),
        *_names("brand artist", "id"),
    ],
    "time": [
        *("timestamp", "time", "datetime", "eventtime", "eventtimestamp", "ts", "unixtime"),
        *_names("created occurred clicked viewed played purchased", "at"),
        *_names("time timestamp ts epoch", "ms millis us ns s sec seconds utc"),
        *(name for name in _names(_ACTS, "timestamp datetime time ts") if "eventtime" not in name),
        *("epoch", "timeofday", "hhmmss", "hourmin", "hour"),
        *_DATES,
    ],
    "date": _DATES,  # completes a time column that holds only the time of day
    "session": [
        *_names("session"),
        "usersession",
        *_names("visit invoice basket", "id - no"),
        "orderid",
    ],
    "event": [
        *("eventtype", "event", "eventname", "actiontype", "action", "interactiontype"),
        *("behaviortype", "behaviourtype", "type"),
    ],
    "value": [],  # a price, a quantity or a rating: only its user can say
}


class MissingColumnsError(InputError):
    """A table lacks a column that it must have."""


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    """A name without its case, its punctuation or a `:type` suffix."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.strip().casefold())


def look_alike(row: Sequence[str], other: Sequence[str], position: int) -> bool:
    """Whether two rows have digits at `position`, laid out in one way, as two times would be."""
    if position >= min(len(row), len(other)):
        return False
    shape = _shape(row[position])
    return "0" in shape and shape == _shape(other[position])


def _shape(cell: str) -> str:
    """`00-0-0 0:0` for 2024-01-31 14:05: which runs are letters, short numbers and long ones."""
    numbers = re.sub(
        r"\d\d?(\d)?\d*(\.\d+)?", lambda run: "00" if run[1] else "0", cell.strip(' "')
    )
    return re.sub(r"[^\W\d]+", "a", numbers)


@dataclass(frozen=True)
class Columns:
    """The names to look for, by role, and the roles that a table must have.

    A name made of digits is a position, counted from 0. `key` is the role whose values tell a
    row of data from a header or a title. `types` are the names of a column of event types that
    nobody asked for: it is read if it looks like one, and has no say in anything else.
    """

    names: Mapping[str, Sequence[str]]
    required: Sequence[str]
    key: str = "time"
    types: Sequence[str] = ()

    @classmethod
    def wanted(cls, settings: DataSettings, format_names: Mapping[str, str]) -> "Columns":
        """The usual names, overridden by a format's, overridden by the settings'."""
        named = dict(format_names)
        for role in USUAL_NAMES:
            if name := getattr(settings, f"{role}_column", None):
                named[role] = name
        names = USUAL_NAMES | {role: [name] for role, name in named.items()}
        required = [*REQUIRED, *named, "event"]
        types = () if settings.event_types or "event" in named else names.pop("event")
        return cls(names, [role for role in dict.fromkeys(required) if role in names], types=types)

    def is_named(self, role: str) -> bool:
        """Whether the user or a format chose the role's column."""
        return len(self.names.get(role, ())) == 1

    def position(self, role: str) -> int | None:
        is_position = self.is_named(role) and self.names[role][0].isdecimal()
        return int(self.names[role][0]) if is_position else None

    def candidates(self, header: Sequence[str]) -> dict[str, list[int]]:
        """The positions in `header` that could fill each role, best first."""
        positions = defaultdict(list)
        for at, name in enumerate(header):
            positions[_plain(name)].append(at)
        found = {}
        for role, names in self.names.items():
            if (given := self.position(role)) is not None and given < len(header):
                found[role] = [given]
            elif alike := [at for name in names for at in positions[_plain(name)]]:
                found[role] = [at for at in alike if [header[at]] == names] or alike
        return found

    def missing(self, header: Sequence[str]) -> list[str]:
        """The required roles that `header` lacks. Sessions stand in for users that are absent."""
        found = set(self.candidates(header))
        if "session" in found and not self.is_named("user"):
            found.add("user")
        return [role for role in self.required if role not in found]

    def likeness(self, row: Sequence[str]) -> tuple[bool, int, bool]:
        """How much a row looks like the header."""
        return not self.missing(row), len(self.candidates(row)), sum(map(bool, row)) > 1

    def locate(self, rows: Sequence[Sequence[str]]) -> tuple[Sequence[str], int]:
        """The header of a table that begins with `rows`, and how many rows precede its body."""
        at = max(range(len(rows)), key=lambda at: self.likeness(rows[at]))
        nameless = [""] * max(map(len, rows))
        if self.missing(nameless):
            return rows[at], at + 1
        # Positions alone give the columns, so there may be no header.
        key = self.candidates(nameless)[self.key][0]
        full = [at for at, row in enumerate(rows) if any(row) and not self.missing([""] * len(row))]
        for at, row in enumerate(rows):
            is_event = full and any(look_alike(row, rows[full[-1]], n) for n in range(len(row)))
            if at in full:
                is_name = row[key] == str(key) or not (is_event or re.search(r"\d\d", row[key]))
                return (row, at + 1) if is_name else (nameless, at)
            if is_event and len(row) > 1:  # cut short, or by a quoted line break
                return nameless, at
        return nameless, 0

    def find(self, header: Sequence[str]) -> tuple[dict[str, int], list[str]]:
        """The position in `header` of each role that it has, and notices of doubtful choices."""
        if missing := self.missing(header):
            raise MissingColumnsError(self._describe_missing(missing, header))
        candidates = self.candidates(header)
        positions = {role: found[0] for role, found in candidates.items()}
        notices = [
            f"The {role} is read from column {header[first]!r}, not from {header[other]!r}; "
            f"--data.{role}_column chooses."
            for role, (first, *others) in candidates.items()
            for other in others
            if role != "date" and other not in positions.values()
        ]
        if "date" in positions and positions["date"] == positions.get("time"):
            del positions["date"]
        return positions, notices

    def _describe_missing(self, roles: Sequence[str], header: Sequence[str]) -> str:
        lacking = " and no ".join(
            f"{role} column" + (f" {self.names[role][0]!r}" if self.is_named(role) else "")
            for role in roles
        )
        present = ", ".join(f"{at}: {cell[:40]!r}" for at, cell in enumerate(header[:20]))
        flags = " and ".join(f"--data.{role}_column" for role in roles if role in USUAL_NAMES)
        ways_out = f"give {flags} a name or a position (from 0), or " if flags else ""
        if not self.candidates(header):
            ways_out += "add a header row, or "
        return f"No {lacking} among {present}: {ways_out}give the log's layout with --format."
