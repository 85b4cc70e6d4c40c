"""Which column of a table holds the user, the item, the time and so on."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

REQUIRED = ("user", "item", "time")


def _ids(nouns: str) -> list[str]:
    return [noun + suffix for suffix in ("id", "", "no") for noun in nouns.split()]


# By role, best first, as `_plain` spells them.
USUAL_NAMES = {
    "user": [*_ids("user customer visitor client member account"), "uid", "username"],
    "item": [
        *_ids("item product track song movie article video book content"),
        *("sku", "stockcode", "asin", "iid"),
    ],
    "time": [
        *("timestamp", "time", "datetime", "eventtime", "eventtimestamp", "ts", "unixtime"),
        *("createdat", "date", "eventdate", "invoicedate", "orderdate"),
    ],
    "date": ["date", "eventdate"],  # completes a time column that holds only the time of day
    "session": [*_ids("session"), "usersession", *_ids("visit invoice basket"), "orderid"],
    "event": ["eventtype", "event", "eventname", "actiontype", "action", "interactiontype", "type"],
}


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    """A name without its case, its punctuation or a `:type` suffix."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.strip().casefold())


@dataclass(frozen=True)
class Columns:
    """The names to look for, by role, and the roles that a table must have."""

    names: Mapping[str, Sequence[str]]
    required: Sequence[str]

    @classmethod
    def wanted(cls, settings: DataSettings, format_names: Mapping[str, str]) -> "Columns":
        """The usual names, overridden by a format's, overridden by the settings'."""
        named = dict(format_names)
        for role in ("user", "item", "time", "session", "event"):
            if name := getattr(settings, f"{role}_column"):
                named[role] = name
        names = USUAL_NAMES | {role: [name] for role, name in named.items()}
        required = [*REQUIRED, *named, "event"]
        if not settings.event_types:
            del names["event"]
        return cls(names, [role for role in dict.fromkeys(required) if role in names])

    def candidates(self, header: Sequence[str]) -> dict[str, list[int]]:
        """The positions in `header` that could fill each role, best first."""
        positions = defaultdict(list)
        for at, name in enumerate(header):
            positions[_plain(name)].append(at)
        found = {}
        for role, names in self.names.items():
            exact = [at for at, name in enumerate(header) if [name] == names]
            alike = [at for name in names for at in positions[_plain(name)]]
            if alike:
                found[role] = exact or alike
        return found

    def find(self, header: Sequence[str]) -> tuple[dict[str, int], list[str]]:
        """The position in `header` of each role that it has, and notices of doubtful choices."""
        candidates = self.candidates(header)
        for role in self.required:
            if role not in candidates:
                raise InputError(self._describe_missing(role, header))
        positions = {role: found[0] for role, found in candidates.items()}
        notices = [
            f"The {role} is read from column {header[first]!r}, not from {header[other]!r}; "
            f"--data.{role}_column chooses."
            for role, (first, *others) in candidates.items()
            for other in others
            if role != "date" and other not in positions.values()
        ]
        if positions.get("date") == positions["time"]:
            del positions["date"]
        return positions, notices

    def _describe_missing(self, role: str, header: Sequence[str]) -> str:
        name = f" {self.names[role][0]!r}" if len(self.names[role]) == 1 else ""
        present = ", ".join(repr(column[:40]) for column in header[:20])
        flag = f"name it with --data.{role}_column, or " if role in USUAL_NAMES else ""
        if not self.candidates(header):
            flag += "add a header row, or "
        return f"No {role} column{name} among {present}: {flag}give the log's layout with --format."
