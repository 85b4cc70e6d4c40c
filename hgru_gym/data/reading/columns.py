"""Which row of a table is its header, and which column holds the user, the item and so on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import polars as pl

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.reading.dates import DAY
from hgru_gym.data.reading.times import HOUR, TIME_OF_DAY, possible_times
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

MAX_TYPES = 100  # a column with more distinct values holds something other than event types


def combine(stems: str, suffixes: str = "id - no code key number num uuid") -> list[str]:
    """Return every stem with every suffix. Among either, `-` stands for none."""
    return [(stem + suffix).strip("-") for suffix in suffixes.split() for stem in stems.split()]


_USERS = "user customer visitor client member account"
_OTHER_USERS = "person buyer shopper listener reader viewer player reviewer cust usr"
_ITEMS = "item product track song movie article video book content"
_OTHER_ITEMS = "goods listing news game prod"
_ACTIONS = "event action visit click order invoice purchase transaction interaction behavior log"
_DEVICES = combine(
    "userpseudo anonymous anon visitor client domainuser cookie browser distinct device", "id"
)
_EMAILS = combine("customer user -", "email emailaddress")
_DATES = ["date", *combine(f"event invoice {_ACTIONS}", "date"), "dt"]
_CLOCKS = ["timeofday", "hhmmss", "hourmin", "hour"]
ITEM_NAMES = [
    *combine(_ITEMS),
    *("sku", "stockcode", "asin", "iid", "aid"),
    *combine(f"sku isbn {_OTHER_ITEMS}"),
]
# These serve only if no other name fits, even one with more words before it.
_OTHER_USER_NAMES = [*_EMAILS, "customername", *_DEVICES]
_OTHER_ITEM_NAMES = [*combine(_ITEMS, "uri url name title"), "brandid", "artistid"]
_LAST_RESORTS = {*_OTHER_USER_NAMES, *_OTHER_ITEM_NAMES} - set(combine(_USERS))
# The usual names of each role, best first, in lower case and without punctuation.
_USUAL_NAMES = {
    "user": [*combine(_USERS), "uid", "username", *combine(_OTHER_USERS), *_OTHER_USER_NAMES],
    "item": [*ITEM_NAMES, *_OTHER_ITEM_NAMES],
    "time": [
        *("timestamp", "time", "datetime", "eventtime", "eventtimestamp", "ts", "unixtime"),
        *combine("created occurred clicked viewed played purchased", "at"),
        *combine("time timestamp ts epoch", "ms millis us ns s sec seconds utc"),
        *combine(_ACTIONS, "timestamp datetime time ts"),
        "epoch",
        *_DATES,
    ],
    "date": [*_DATES, "day"],  # completes a time column that holds only the time of day
    "session": [
        *combine("session"),
        "usersession",
        *combine("visit invoice basket", "id - no"),
        "orderid",
    ],
    "device": _DEVICES,
    "event": [
        *("eventtype", "event", "eventname", "actiontype", "action", "interactiontype"),
        *("behaviortype", "behaviourtype", "type"),
    ],
    "quantity": combine("quantity qty units", "- ordered sold purchased"),
    "value": [],  # a price, a quantity or a rating: only the user can say which is meant
}
OPTIONAL_ROLES = {"date", "device", "event", "quantity"}
# These do not count after another word: `new_user` holds no users, and `watch_time` no times.
_WHOLE_NAMES = {
    *f"{_USERS} {_OTHER_USERS} {_ITEMS} {_OTHER_ITEMS}".split(),
    *("session", "visit", "invoice", "basket", "event", "action", "type", "id", "email", "day"),
    *_USUAL_NAMES["time"],
}
_ID_WORD = re.compile(r"\b(\w?id|uuid|key|code|no)$")
_TIME_WORD = re.compile(r"time|date|\b(ts|dt|at|on|day|hour|when)\b")


class MissingColumnsError(InputError):
    """A table lacks a column that it must have."""


def _words(name: str) -> str:
    """Return `click article id` for `clickArticleID`. Dots stay, and a final unit or type goes."""
    name = re.sub(r"(:(token|float)(_seq)?|\.\$\w+|(?<=\w) *[(\[].*[)\]])\s*$", "", name)
    return re.sub(r"[^\w.]|_|(?<=[a-z])(?=[A-Z])", " ", name).casefold().strip()


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Return a name in lower case and without punctuation."""
    return re.sub(r"\W", "", _words(name))


@lru_cache(maxsize=4096)
def _endings(name: str) -> list[str]:
    """Return the plain name, and then what is left of it as its leading words are taken away."""
    words = _words(name)
    return [plain_name(name)] + [
        ending
        for gap in re.finditer(r"[ .]+", words)
        if (ending := plain_name(words[gap.end() :])) not in _WHOLE_NAMES or "." in gap[0]
        if ending != "id"
    ]


def look_alike(row: Sequence[str], other: Sequence[str], position: int) -> bool:
    """Return whether two rows have digits laid out in one way at `position`, as two times do."""
    if position >= min(len(row), len(other)):
        return False
    shape = _shape(row[position])
    return "0" in shape and shape == _shape(other[position])


def _shape(cell: str) -> str:
    """Return the layout of letters, short numbers and long ones: `00-0-0` for `2024-01-31`."""
    numbers = re.sub(
        r"\d\d?(\d)?\d*(\.\d+)?", lambda run: "00" if run[1] else "0", cell.strip(' "')
    )
    return re.sub(r"[^\W\d]+", "a", numbers)


def _is_attribute(values: pl.Series, owners: list[pl.Series]) -> bool:
    """Return whether the values stay the same for each id in one of the columns `owners`."""
    return any(
        pl.DataFrame({"id": ids, "value": values}).drop_nulls().unique()["id"].is_unique().all()
        for ids in owners
    )


class Columns:
    """Finds the columns of a log, by their names and by their first values.

    Args:
        settings: Its `*_column` fields name columns. A name made of digits is a position.
        defaults: A format's name for some roles, which the settings override.
    """

    usual: Mapping[str, Sequence[str]] = _USUAL_NAMES
    required: Sequence[str] = ("user", "item", "time")
    key = "time"  # the role whose values tell a row of data from a header or a title
    flag_prefix = ""

    def __init__(self, settings: DataSettings, defaults: Mapping[str, str]) -> None:
        self.settings = settings
        self.named = dict(defaults)
        for role in self.usual:
            if name := getattr(settings, f"{self.flag_prefix}{role}_column", None):
                self.named[role] = name

    def candidates(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Return the positions whose names fit each role, best first."""
        found = {}
        for role, name in self.named.items():
            alike = [at for at, cell in enumerate(header) if plain_name(cell) == plain_name(name)]
            found[role] = [at for at in alike if header[at] == name] or alike
            if name.isdecimal() and int(name) < len(header):
                found[role] = [int(name)]
        for role, names in self.usual.items():
            ranked = sorted(
                (
                    role in self.required and ending in _LAST_RESORTS,
                    skipped > 0,
                    names.index(ending),
                    at,
                )
                for at, cell in enumerate(header)
                for skipped, ending in enumerate(_endings(cell))
                if ending in names
            )
            found.setdefault(role, [at for *_, at in ranked])
        return {role: positions for role, positions in found.items() if positions}

    def likeness(self, row: Sequence[str]) -> tuple[int, bool]:
        """Return a score that is highest for the row that looks most like the header."""
        return len(self.candidates(row)), sum(map(bool, row)) > 1

    def locate(self, rows: Sequence[Sequence[str]]) -> tuple[Sequence[str], int]:
        """Return the header of a table that begins with `rows`, and where its body starts.

        If positions alone give the columns and there is no header, its names are empty.
        """
        nameless = [""] * max(map(len, rows))
        if not self.candidates(nameless).keys() >= {*self.required, *self.named}:
            header = max(rows, key=self.likeness)
            return header, rows.index(header) + 1
        numbering = list(map(str, range(len(nameless))))  # the header that pandas writes
        for at, row in enumerate(rows):
            alike = (look_alike(row, below, n) for below in rows[at + 1 :] for n in range(len(row)))
            if list(row) != numbering and (any(alike) or at == len(rows) - 1):
                return rows[at - 1] if at and len(rows[at - 1]) >= len(row) else nameless, at
        return nameless, 0

    def find(
        self, header: Sequence[str], sample: list[pl.Series], ledger: Ledger
    ) -> dict[str, int]:
        """Return the position of each role. `sample` holds the first values of each column."""
        candidates = self.candidates(header)
        positions: dict[str, int] = {}
        for role, found in candidates.items():
            # The sessions may serve as the users too, and the quantities as the values.
            if role not in (*self.named, "session", "quantity"):
                found = [at for at in found if at not in positions.values()]
            if role == "event" and not (role in self.named or self.settings.event_types):
                found = [at for at in found if sample[at].n_unique() <= MAX_TYPES]
            if found:
                positions[role] = found[0]
        self.require(self.named, positions, header)
        self.infer(positions, header, sample)
        for role, at in positions.items():
            is_usual = plain_name(header[at]) in self.usual.get(role, ())
            rivals = set(candidates.get(role, ())) - set(positions.values())
            if role not in (*self.named, "date") and (rivals or not is_usual):
                ledger.notice(
                    f"The {role} is read from column {header[at] or at!r}; "
                    f"--data.{self.flag_prefix}{role}_column chooses another."
                )
        return positions

    def convert(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """Return a table with a column for each role, as it should be before lists become rows."""
        return frame

    def require(self, roles: Iterable[str], positions: dict, header: Sequence[str]) -> None:
        """Refuse a table in which some of `roles` were not found."""
        if not (missing := [role for role in roles if role not in positions]):
            return
        lacking = " and no ".join(
            f"{role} column" + (f" {self.named[role]!r}" if role in self.named else "")
            for role in missing
        )
        present = ", ".join(f"{at}: {cell[:40]!r}" for at, cell in enumerate(header[:20]))
        flags = " and ".join(f"--data.{self.flag_prefix}{role}_column" for role in missing)
        raise MissingColumnsError(
            f"No {lacking} among {present}: add a header row if there is none, give {flags} a "
            "name or a position (from 0), or give a log's layout with --format."
        )

    def infer(
        self, positions: dict[str, int], header: Sequence[str], sample: list[pl.Series]
    ) -> None:
        """Add to `positions` the roles that the values show where the names do not."""
        free = [at for at in range(len(header)) if at not in positions.values()]
        ids = [at for at in free if _ID_WORD.search(_words(header[at]))]
        owners = [
            sample[positions[role]] for role in ("user", "item", "session") if role in positions
        ]
        if len(owners) == 1 or "item" not in positions:
            # The missing id is the only other one that recurs, and does not describe a known one.
            fitting = [
                at
                for at in ids
                if sample[at].is_duplicated().any() and not _is_attribute(sample[at], owners)
            ]
            if owners and len(fitting) == 1:
                positions["user" if "item" in positions else "item"] = fitting[0]
        if "time" not in self.named:
            others = [at for at in free if at not in ids]
            self._infer_time(positions, header, sample, others, owners[:2])
        needed = self.required["session" in positions :]  # sessions stand in for absent users
        self.require([*needed, "event"] if self.settings.event_types else needed, positions, header)
        if "user" in positions:
            return
        for at in set(free) - set(positions.values()):
            if sample[at].drop_nulls().n_unique() > 1 and _is_attribute(sample[at], owners[-1:]):
                raise InputError(
                    f"No user column has a usual name, but {header[at]!r} stays the same within "
                    f"each session: pass --data.user_column {header[at]!r} if it holds the users, "
                    f"or --data.user_column {header[positions['session']]!r} if the log has none."
                )

    def _infer_time(
        self,
        positions: dict[str, int],
        header: Sequence[str],
        sample: list[pl.Series],
        free: list[int],
        owners: list[pl.Series],
    ) -> None:
        """Find a time column that has no usual name, and join a date to its time of day."""
        if "date" in positions:
            free.insert(0, positions["date"])
        named = [at for at in free if _TIME_WORD.search(_words(header[at]))]

        def rank(at: int) -> tuple[bool, bool, int]:
            # A refund's time is mostly empty, and a sign-up's stays the same for each user.
            values = sample[at]
            is_doubtful = values.null_count() > values.count() or _is_attribute(values, owners)
            return is_doubtful, at not in named, -values.count() * values.n_unique()

        if "time" not in positions or _is_clock(sample[positions["time"]]):
            dated = [at for at in free if possible_times(sample[at], self.settings)]
            if found := sorted(dated, key=rank) or named:
                positions["date" if "time" in positions else "time"] = found[0]
            if "time" not in positions:
                return
        chosen = positions["time"]
        if positions.get("date") == chosen:
            del positions["date"]
        dates = [x for x in possible_times(sample[chosen], self.settings) if (x % DAY == 0).all()]
        ticks = {}
        for at in free if dates else ():
            is_named = plain_name(header[at]) in (*_USUAL_NAMES["time"], *_CLOCKS)
            days = sample[chosen] if is_named or _is_clock(sample[at]) else None
            for times in possible_times(sample[at], self.settings, days):
                # The two columns may be in different time zones.
                agrees = any((times - x).is_between(-14 * HOUR, 38 * HOUR).all() for x in dates)
                if agrees and times.count() >= dates[0].count() and (times % DAY).max():
                    ticks[at] = times.n_unique()
        if ticks:
            positions.update(time=max(ticks, key=ticks.__getitem__), date=chosen)


def _is_clock(values: pl.Series) -> bool:
    """Return whether the values are times of day. Durations seldom reach six hours."""
    if values.dtype != pl.String:
        return values.dtype == pl.Time
    clocks = values.drop_nulls().str.extract(TIME_OF_DAY).fill_null("")
    is_daytime = clocks.str.contains(r"(?i)^(0?[6-9]|1\d|2[0-3]):|[ap]m$")
    return clocks.str.contains(r"^([01]?\d|2[0-3]):").all() and is_daytime.any()
