"""What a shop gets with no options: open sessions, guests, and no harm from one visitor."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from hgru_gym import InputError, Recommender
from hgru_gym.models.trace import Trace
from hgru_gym.recommender.queries import as_datetime
from hgru_gym.runs import DEMO_RUN

pytestmark = pytest.mark.filterwarnings("ignore::hgru_gym.recommender.UnknownUsersWarning")
BASKET = ["item-3", "item-12", "item-40"]


@pytest.fixture
def shop():
    return Recommender.load(DEMO_RUN)


def after_the_log(shop, seconds=60):
    return as_datetime(shop.log.times.max()) + timedelta(seconds=seconds)


def home_page(shop):
    return [item for item, _ in shop.recommend(None, [], 5)]


@pytest.mark.parametrize("live", [False, True])
def test_asking_by_user_continues_their_open_session(shop, live):
    time = datetime.now(UTC) if live else after_the_log(shop)
    for item in BASKET:
        shop.observe("user-7", item, time)
    assert shop.recommend("user-7") == shop.recommend("user-7", BASKET)
    assert shop.recommend("user-7") != shop.recommend("user-7", [])


def test_a_session_closes_after_the_idle_gap(shop):
    time = datetime.now(UTC) - timedelta(minutes=31)
    for seconds, item in enumerate(BASKET):
        shop.observe("user-7", item, time + timedelta(seconds=seconds), "visit")
    assert shop.recommend("user-7") == shop.recommend("user-7", [])
    assert shop.recommend("user-7", session="visit") == shop.recommend("user-7", BASKET)
    for seconds, items in ((1, BASKET[:2]), (1800, BASKET), (1803, [])):
        at = time + timedelta(seconds=seconds)
        assert shop.recommend("user-7", at=at) == shop.recommend("user-7", items, at=at)


def test_a_session_stays_whole_when_an_update_takes_in_its_start(shop):
    log, session = shop.log, shop.log.session_of_event[shop.log.times.argmax()]
    events = log.events(np.array([session]))
    user = log.user_ids[log.session_users[session]]
    before = Recommender(log.keep_events(log.session_of_event != session), shop.model, None)
    for one in (shop, before):
        for item, time in zip(log.items[events], log.times[events], strict=True):
            one.observe(user, log.item_ids[item], as_datetime(time))
        one.observe(user, "item-3", after_the_log(shop))
    assert dict(shop.recommend(user, agent=False)) == pytest.approx(dict(before.recommend(user)))


@pytest.mark.parametrize("guest", ["guest", "Anonymous", "(not set)"])
def test_guests_do_not_share_a_history(shop, guest):
    for item in BASKET:
        shop.observe(guest, item, after_the_log(shop))
    assert shop.recommend(guest) == shop.recommend(None)
    for item in BASKET:
        shop.observe(guest, item, after_the_log(shop), "a")
    assert shop.recommend(guest, session="a") == shop.recommend(None, BASKET)
    assert shop.recommend(guest, session="b") == shop.recommend(None)


def test_a_missing_item_is_no_item(shop):
    with pytest.raises(InputError, match="needs an item"):
        shop.observe("user-7", "NULL", after_the_log(shop))


@pytest.mark.parametrize("known", [False, True])
def test_one_visitor_cannot_take_the_home_page(shop, known):
    lately = shop.log.items[shop.log.times.argsort()[-2000:]]
    unwanted = np.setdiff1d(np.arange(shop.model.n_items), lately)[:3]
    items = [shop.log.item_ids[item] for item in unwanted] if known else ["TYPO-SKU"]
    for number, item in enumerate(items * 20):
        shop.observe("bot", item, after_the_log(shop, number * 60))
    assert not set(items) & set(home_page(shop))
    for number in range(20):
        shop.observe(f"person {number}", items[0], after_the_log(shop, 3600))
    assert items[0] == home_page(shop)[0]


def test_an_unlisted_item_needs_a_second_visitor(shop):
    soon = after_the_log(shop, 90)  # the ranker reads the clock, so both answers get one time
    before = shop.recommend(at=soon)
    shop.observe("bot", "TYPO-SKU", after_the_log(shop))
    assert list(dict(shop.recommend(k=9999)))[-1] == "TYPO-SKU"
    assert shop.recommend(at=soon) == before
    shop.observe("ann", "TYPO-SKU", after_the_log(shop))
    assert shop.recommend(at=soon) != before


def test_one_visitor_cannot_take_it_through_an_update(shop, monkeypatch):
    log, item = shop.log, shop.log.item_ids.index("item-704")
    long_sessions = np.flatnonzero(log.session_lengths >= 12)
    items = log.items.copy()
    items[log.events(long_sessions[[log.session_times[long_sessions].argmax()]])] = item
    monkeypatch.setattr("hgru_gym.runs.Run.log", replace(log, items=items))
    for is_update in (False, True):
        monkeypatch.setattr("hgru_gym.runs.Run.is_update", is_update)
        assert ("item-704" in home_page(Recommender.load(DEMO_RUN))) != is_update


def test_a_visitors_fast_clock_hides_nobodys_events(shop):
    now = datetime.now(UTC)
    shop.observe("ann", "item-1", now)
    shop.observe("bot", "item-2", now + timedelta(days=999))
    for number in range(20):
        shop.observe(f"person {number}", "item-704", now)
    assert shop.recommend(at=now + timedelta(seconds=1))[0][0] == "item-704"


@pytest.mark.parametrize("gap", [1, 7200], ids=["one session", "many sessions"])
def test_a_call_reads_a_bounded_part_of_a_bots_history(shop, gap, monkeypatch):
    ids, read, states_of = shop.log.item_ids, [], Trace.states_of
    for number in range(1100):
        shop.observe("bot", ids[number % 500], after_the_log(shop, number * gap))
    monkeypatch.setattr(
        Trace, "states_of", lambda *args: read.append(len(args[2])) or states_of(*args)
    )
    assert len(shop.recommend("bot")) == 5
    assert 0 < sum(read) <= 1024 and len(read) <= 64


def test_the_bounds_on_a_logged_history_keep_its_latest_part(shop, monkeypatch):
    log = shop.log
    user = np.diff(log.user_offsets).argmax()
    sessions = [log.session_items(one) for one in range(*log.user_offsets[user : user + 2])]
    latest = [[log.item_ids[item] for item in one] for one in (sessions[-2][-1:], sessions[-1])]
    plain = Recommender(log, shop.model, shop.agent)
    monkeypatch.setattr("hgru_gym.recommender.histories.MAX_LOGGED_EVENTS", len(latest[1]) + 1)
    assert plain.recommend(log.user_ids[user]) == plain.recommend(None, history=latest)
    monkeypatch.setattr("hgru_gym.recommender.histories.MAX_LOGGED_SESSIONS", 1)
    assert plain.recommend(log.user_ids[user]) == plain.recommend(None, history=latest[1:])


def test_a_retried_call_counts_once(shop):
    for item in (*BASKET, BASKET[-1]):
        shop.observe("ann", item, after_the_log(shop))
    assert shop.recommend("ann", [], agent=False) == shop.recommend(history=[BASKET], agent=False)


def test_a_logged_event_that_another_route_reports_a_second_off_counts_once(shop):
    log, before = shop.log, home_page(shop)
    event = log.times.argmax()
    user = log.user_ids[log.session_users[log.session_of_event[event]]]
    own = shop.recommend(user, [])
    shop.observe(user, log.item_ids[log.items[event]], after_the_log(shop, 1))
    assert shop.recommend(user, []) == own and home_page(shop) == before


def test_a_view_and_its_purchase_are_one_choice_in_a_run_with_types(shop):
    typed = Recommender(replace(shop.log, type_names=["view", "buy"]), shop.model, shop.agent)
    for one, items in ((typed, ["item-3"]), (shop, ["item-3"] * 2)):
        for kind in ("view", "buy"):
            one.observe("ann", "item-3", after_the_log(shop), type=kind)
        assert one.recommend("ann") == one.recommend(None, items)
