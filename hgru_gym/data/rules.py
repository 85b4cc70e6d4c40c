"""The rules for ids, guests, sessions and duplicates that `prepare`, `update` and `observe` share.

The log reader applies the patterns to whole columns, and `EventRules` applies them to one event.
Importing this module does not import polars.
"""

import hashlib
import json
import re
import unicodedata
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

SECOND = 1_000_000  # times are in microseconds
# Two routes report the same event less than this far apart: one may cut its times to whole
# seconds, and its clock may be a second off too.
SAME_EVENT_GAP = 2 * SECOND

# The patterns below must mean the same to polars and to Python.
# What exports write where there is no id, in any case, bare or in brackets.
_PLACEHOLDERS = (
    r"^[(<\[]?(unknown|undefined|none|null|nil|n/a|not[ _-]?(set|provided|available)"
    r"|object Object|-+|\?|0{8}(-0+)+)[)>\]]?$|^\((other|blank|empty)\)$"
)
PLACEHOLDER = f"(?i){_PLACEHOLDERS}"
GUEST = (
    r"(?i)^[(<\[]?(guest|anon|anonymous|unknown|undefined|none|null|not[ _]logged[ _]in"
    rf"|logged[ _]out)([ _]?user)?[)>\]]?$|{_PLACEHOLDERS}"
)
# What no id looks like, and what to tell the user.
MALFORMED_IDS = {
    r"""^\[?\{\s*["'].*:.*[}\]]$|^\[\s*(["']|\d+,).*\]$""": (
        "is an object or a list: give each of its fields a column, or export the log as JSON Lines"
    ),
    r"^\d([.,]\d{1,5})?[eE]\+[1-9]\d$": (
        "was rounded by a spreadsheet, so different ids may have merged: export them again as text"
    ),
    "\n": (
        "holds a line break, which a stray quote can cause: remove it or, if quotes are plain "
        "characters in a file, pass --data.quoted false"
    ),
}


@dataclass(frozen=True)
class EventRules:
    """A run's rules for the events that come after its first log.

    Args:
        settings: The settings that the run's log was read with.
        fillers: For `user` and `item`, the ids such as 0 and -1 that stood for no id in that log.
        forgotten: The `user_digest` of each user who must stay out of the run.
        catalogue_roles: What each column of the run's catalogue was read as.
    """

    settings: DataSettings = DataSettings()
    fillers: Mapping[str, Collection[str]] = field(default_factory=dict)
    forgotten: frozenset[str] = frozenset()
    catalogue_roles: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: DataSettings, counts: Mapping[str, Any]) -> "EventRules":
        """Return the rules of a run, from its data settings and the contents of its `data.json`."""
        forgotten = frozenset(counts.get("forgotten", ()))
        roles = counts.get("catalogue_roles", {})
        return cls(settings, counts.get("fillers", {}), forgotten, roles)

    def clean_id(self, role: str, text: str, known: Container[str] = ()) -> str | None:
        """Return the id that `text` spells, or None if it stands for no id.

        Args:
            role: `user`, `item`, `session` or `type`.
            text: The id as it was given.
            known: The ids so far. "12.0" is "12", and an accent is composed, if that id is known.

        Raises:
            InputError: If the text is an object, a rounded number or more than one line.
        """
        text = text.strip()
        if text in known:
            return text
        missing_values = self.settings.missing_values
        if not text or text in missing_values:
            return None
        if role == "type":
            return text
        for pattern, complaint in MALFORMED_IDS.items():
            if re.search(pattern, text):
                raise InputError(f"The {role} id {text!r:.80} {complaint}.")
        # A placeholder for a user means a guest, and `visitor` deals with those.
        is_no_id = re.search(PLACEHOLDER, text) or text in self.fillers.get(role, ())
        if is_no_id and missing_values and role != "user":
            return None
        plain = re.sub(r"^(-?\d+)[.,]0$", r"\1", unicodedata.normalize("NFC", text))
        return plain if plain in known else text

    def is_guest(self, user: str | None) -> bool:
        """Return whether a user id is missing or stands for many people."""
        if user is None:
            return True
        if self.settings.guest_ids is not None:
            return user in map(str, self.settings.guest_ids)
        return bool(re.search(GUEST, user)) or user in self.fillers.get("user", ())

    def visitor(self, user: str | None, session: str | None) -> str | None:
        """Return the id that an event is filed under, or None if it belongs to nobody's history.

        Each session of a guest is a user of its own, such as `guest/17`.
        """
        if not self.is_guest(user):
            return user
        if session is None or not (user or self.settings.keep_anonymous):
            return None
        return f"{user or 'guest'}/{session}"

    def is_forgotten(self, user: str) -> bool:
        """Return whether the user must stay out of the run."""
        return user_digest(user) in self.forgotten

    def keeps_type(self, event_type: str | None) -> bool:
        """Return whether events of this type count. Those with no type always do."""
        wanted = self.settings.event_types
        return event_type is None or not wanted or event_type in map(str, wanted)

    @property
    def idle_gap(self) -> int:
        """The longest pause, in microseconds, within a session that has no id."""
        return int(min(self.settings.idle_minutes * 60 * SECOND, 2**62))

    def starts_session(self, gap: Any) -> Any:
        """Return whether a pause of `gap` microseconds, or each of an array, starts a session."""
        return gap > self.idle_gap


def same_choice(event_type: Any, previous_type: Any, first_type: Any) -> Any:
    """Return whether an event merges into the one before it, as a cart does after a view.

    The types are those of consecutive events of one item, as single values or as arrays.
    """
    return (event_type != previous_type) | (event_type != first_type)


def event_key(
    user: str | None,
    item: str,
    time: int,
    session: str | None = None,
    event_type: str | None = None,
    event_id: str | None = None,
    nth: int = 0,
    value: float | None = None,
) -> bytes:
    """Return 16 bytes that an event shares only with its retries.

    An `event_id` need only be unique for its user and item, so the lines of an order may share
    one. `nth` tells apart events that are sent together and are otherwise equal.
    """
    details = [time, session, event_type, value] if event_id is None else event_id
    return hashlib.sha256(json.dumps([user, item, details, nth]).encode()).digest()[:16]


def user_digest(user: str) -> str:
    """Return the hash under which a forgotten user is recorded, so that the id itself can go."""
    return hashlib.sha256(user.encode()).hexdigest()[:32]
