"""The rules for one event agree with the reader's rules for a column."""

import polars as pl
import pytest

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.reading.events import read_events
from hgru_gym.data.rules import EventRules, event_key
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError
from tests.data.shorthands import shop

SPELLINGS = [
    *("plain", " padded ", "", "NULL", "NA", "(not set)", "<Unknown>", "--", "-1", "0", "guest"),
    *("Anonymous User", "guests", "00000000-0000-0000", '{"id": 1}', "1.23E+15", "two\nlines"),
]


@pytest.mark.parametrize("role", ["user", "item", "session"])
@pytest.mark.parametrize("settings", [DataSettings(), DataSettings(guest_ids=("plain", 0))])
def test_one_event_is_read_as_the_last_row_of_a_log_would_be(role, settings):
    log = shop(users=3, days=2)
    read_events(log, settings, first := Ledger())
    rules = EventRules(settings, first.fillers)
    for text in SPELLINGS:
        event = {
            "user": "u",
            "item": "i",
            "time": log["time"].max() + 1,
            "session": "s",
            role: text,
        }
        try:
            events = read_events(pl.concat([log, pl.DataFrame(event)]), settings, Ledger())
        except InputError:
            with pytest.raises(InputError):
                rules.clean_id(role, text)
            continue
        user, item, session = (rules.clean_id(x, event[x]) for x in ("user", "item", "session"))
        expected = [(rules.visitor(user, session), item)] if item and session else []
        users, items = (events.names[x].gather(events[x]) for x in ("user", "item"))
        assert list(zip(users, items, strict=True))[len(log) :] == expected, text


def test_only_a_retry_shares_an_events_key():
    assert event_key("u", "i", 1, event_id="order") == event_key("u", "i", 2, event_id="order")
    others = [
        event_key("u", "i", 1),
        event_key("u", "i", 1, nth=1),
        event_key("u", "i", 1, event_type="buy"),
        event_key("u", "i", 1, event_id="order"),
        event_key("u", "j", 1, event_id="order"),
    ]
    assert len(set(others)) == len(others)
