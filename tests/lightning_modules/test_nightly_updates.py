"""What goes wrong when a shop updates every night."""

from datetime import UTC, datetime, timedelta
from itertools import count

import numpy as np
import polars as pl
import pytest

import hgru_gym
from hgru_gym.data.settings import DataSettings
from hgru_gym.runs import DEMO_RUN, Run
from hgru_gym.runs.prepared import Prepared
from lightning_modules.update import run_update
from tests.support import QUIET, random_model

OPTIONS = {"accelerator": "cpu", "quiet": True}
FINAL = "models/hgru4rec"
START = datetime(2024, 10, 20, tzinfo=UTC)
LATER = START + timedelta(days=100)
ROW = pl.int_range(pl.len())


def rows(*events, columns=("user", "item", "time", "event", "price")):
    """Each event's time is given in seconds after LATER."""
    events = [
        (user, item, LATER + timedelta(seconds=at), *rest) for user, item, at, *rest in events
    ]
    return pl.DataFrame(events, columns[: len(events[0])], orient="row")


def shop():
    events = [
        (f"u{day % 7}", f"p{(day + step) % 9}", START + timedelta(days=day, minutes=step), "view")
        for day in range(60)
        for step in range(4)
    ]
    return pl.DataFrame(events, ["user", "item", "time", "event"], orient="row")


@pytest.fixture
def make_run(tmp_path):
    """Makes a run with untrained models, which is enough to see what an update does with rows."""

    def make(log, items=None, **settings):
        prepared = Prepared.of(log, DataSettings(**settings), items)
        run = Run.create(tmp_path / "run", prepared.log, prepared.counts, prepared.settings)
        for name, split in (("environment", "environment"), ("hgru4rec", "train")):
            model = random_model(run.log.learnt("train")[0], epochs=1)
            run.save_model(name, model, {"sessions": split, "seed": 0})
        return hgru_gym.Run(run.path)

    return make


@pytest.fixture
def update(tmp_path):
    nights = count()
    return lambda run, new=None, **options: run.update(
        new, tmp_path / f"night-{next(nights)}", **OPTIONS, **options
    )


def events_of(run, user, *fields):
    """The user's items or, with `fields`, a tuple of the item and those."""
    log = run.log
    if user not in log.user_ids:
        return []
    events = np.flatnonzero(log.session_users[log.session_of_event] == log.user_ids.index(user))
    columns = {
        "item": lambda event: log.item_ids[log.items[event]],
        "outcome": lambda event: log.type_names[log.event_outcomes[event]],
        "value": lambda event: np.nan_to_num(log.event_values[event]),
    }
    return [
        tuple(columns[name](event) for name in ("item", *fields))
        if fields
        else columns["item"](event)
        for event in events
    ]


def save_as_released(frame, path):
    """Write a file as `Recommender.save` did in the first release that had it."""
    frame.with_columns(session=pl.lit(None, pl.String)).write_parquet(path)
    return path


@pytest.fixture
def demo(tmp_path):
    """The demo run's models, without its test days, and the rows of those days."""
    whole = Run(DEMO_RUN)
    log, counts = whole.log, whole.read_json("data.json")
    run = Run.create(tmp_path / "demo", log.without_test, counts, whole.data_settings)
    for name in ("models/environment", FINAL):
        run.save(name, *whole.load(name))
    events = log.events(log.sessions("test"))
    later = {
        "user": log.user_id_array[log.session_users[log.session_of_event[events]]].tolist(),
        "item": pl.Series(log.item_ids).gather(log.items[events]),
        "time": pl.Series(log.times[events]).cast(pl.Datetime("us")),
    }
    return hgru_gym.Run(run.path), pl.DataFrame(later).sort("time")


def test_a_night_leaves_rare_items_where_they_were(demo, update):
    """From a sample's gradients alone, their Adagrad sums were near zero, and decay erased them."""
    run, later = demo
    night = later[:500].with_columns(
        item=pl.when(ROW % 2 == 0).then(pl.lit("hit")).otherwise("item")
    )
    before, after = (
        one.load_model("hgru4rec", "cpu").network.items for one in (run, update(run, night))
    )
    rare = slice(len(before) * 3 // 4, len(before))
    assert 0 < ((after[rare] - before[rare]).norm(dim=1) / before[rare].norm(dim=1)).mean() < 0.15


def test_weights_that_are_worse_on_held_out_events_are_not_served(demo, update, tmp_path):
    run, later = demo
    weights, metadata = run.load(FINAL)
    metadata["settings"]["learning_rate"] *= 50
    run.save(FINAL, weights, metadata)
    updated = update(run, later := later[:1000])
    assert updated.digest(FINAL) == run.digest(FINAL)
    assert len(updated.log.items) == len(run.log.items) + len(later)
    # The next update tries again to learn those events, although it brings none itself.
    summary = run_update(updated, None, tmp_path / "again", fitter=QUIET)
    assert "keeps its old weights, as the new are worse" in summary


def test_it_prints_how_the_old_run_does_on_the_new_events(boost_run, tmp_path, capsys):
    run = hgru_gym.Run(boost_run.path)
    run.update(out=tmp_path / "new", accelerator="cpu")
    printed, results = capsys.readouterr().out, run.read_json("results.json")["test"]
    for method in ("hgru4rec", "hgru4rec+agent"):  # the only new events are the test days
        figures = results[method]["all"]
        assert f"{method} {figures['recall@5']:.4f} / {figures['mrr@5']:.4f}" in printed


@pytest.mark.parametrize("seconds", [-0.75, 1, -1.75])
def test_an_event_counts_once_whatever_its_routes_clock(seconds, make_run, update):
    day = rows(
        ("new", "p1", 0.75), ("new", "p2", 60.75), ("new", "p2", 61.75), ("new", "p3", 99.75)
    )
    again = day.with_columns(pl.col("time") + timedelta(seconds=seconds))
    run = update(update(make_run(shop()), day), again)
    assert events_of(run, "new") == ["p1", "p2", "p2", "p3"]


def test_a_typed_export_gives_observed_events_their_types_and_values(make_run, update, tmp_path):
    export = rows(
        ("new", "p1", 0, "view", None), ("new", "p1", 60, "buy", 2.5), ("new", "p2", 90, "buy", 4.0)
    )
    run = make_run(shop().with_columns(price=1.0), value_column="price")
    run = update(run, save_as_released(export[:, :3], tmp_path / "saved.parquet"))
    run = update(run, export)
    assert events_of(run, "new", "outcome", "value") == [("p1", "buy", 2.5), ("p2", "buy", 4.0)]


def test_a_purchase_that_comes_late_is_the_outcome_for_good(make_run, update):
    export = rows(
        ("new", "p1", 0, "view"),
        ("new", "p1", 9, "cart"),
        ("new", "p1", 20, "buy"),
        ("new", "p2", 90, "view"),
    )
    clicks = export.filter(pl.col("event") != "buy")
    run = update(update(update(make_run(shop()), clicks), export), clicks)
    assert events_of(run, "new", "outcome") == [("p1", "buy"), ("p2", "view")]


def test_a_bad_id_in_a_saved_file_costs_only_its_own_event(make_run, update, tmp_path):
    saved = rows(
        ("new", "p1", 0),
        ("new", "two\nlines", 9),
        ("new", "NULL", 20),
        ("guest", "p3", 30),
        ("new", "p2", 40),
    )
    run = make_run(shop())
    updated = update(run, save_as_released(saved, tmp_path / "saved.parquet"))
    assert events_of(updated, "new") == ["p1", "p2"]
    assert len(updated.log.items) == len(run.log.items) + 2


def test_the_guest_ids_that_the_run_found_stay_guests(make_run, update, tmp_path):
    guests = shop().with_columns(user=pl.lit("0"))
    run = make_run(pl.concat([shop(), guests]).sort("time", maintain_order=True))
    assert "0" not in run.log.user_ids
    day = rows(("0", "p1", 0), ("0", "p2", 60), ("new", "p1", 70))
    run = update(update(run, day), save_as_released(day, tmp_path / "saved.parquet"))
    assert "0" not in run.log.user_ids and events_of(run, "new") == ["p1"]


def test_one_busy_user_does_not_stop_an_update(make_run, update):
    day = [("bot", f"p{n % 9}", 10 * n) for n in range(200)]
    day += [(f"u{n}", "p1", n) for n in range(6)]
    assert len(events_of(update(make_run(shop()), rows(*day)), "bot")) == 200


@pytest.mark.parametrize("lines", ["", "u1,p1,2025-01-28 10:00:00,other\n"])
def test_a_day_with_no_events_is_an_update_like_any_other(lines, make_run, update, tmp_path):
    run = update(make_run(shop(), event_types=("view",)))
    (tmp_path / "quiet.csv").write_text("user,item,time,event\n" + lines)
    quiet = update(run, tmp_path / "quiet.csv")
    assert len(quiet.log.items) == len(run.log.items) and quiet.digest(FINAL) == run.digest(FINAL)


def test_a_new_item_has_the_name_that_the_first_catalogue_gave_it(make_run, update):
    items = pl.DataFrame({"item": ["p1", "unsold"], "title": ["Mug", "Teapot"]})
    log = update(update(make_run(shop(), items)), rows(("new", "unsold", 0))).log
    assert log.label(log.item_ids.index("unsold")) == "unsold (Teapot)"


@pytest.mark.parametrize(("pattern", "day"), [("%m-%d", "01-02"), ("%m/%d/%Y", "01/02/2025")])
def test_january_follows_december_in_the_runs_own_spelling(pattern, day, make_run, update):
    run = make_run(shop().with_columns(pl.col("time").dt.strftime(pattern)))  # to 18 December
    log = update(run, pl.DataFrame({"user": "new", "item": ["p1", "p2"], "time": day})).log
    assert log.times.max() - run.log.times.max() == 15 * 86_400 * 10**6


def test_an_update_reads_the_event_store(make_run, update, tmp_path):
    run, store = make_run(shop().drop("event")), tmp_path / "events.sqlite"
    recommender = hgru_gym.Recommender.load(run.path, "cpu", store=store)
    recommender.update_items([{"item": "novel", "name": "Kettle"}])
    recommender.observe("new", "novel", LATER, type="view")
    recommender.observe("new", "novel", LATER + timedelta(minutes=1), type="buy", value=2.5)
    recommender.observe("guest", "p1", LATER, session="17")
    for source in (store, f"sqlite:///{store}"):  # the second time adds nothing
        run = update(run, source)
        assert events_of(run, "new", "outcome", "value") == [("novel", "buy", 2.5)]
        assert events_of(run, "guest/17") == ["p1"]
        assert run.log.label(run.log.item_ids.index("novel")) == "novel (Kettle)"


def test_a_forgotten_user_stays_out_of_every_later_update(make_run, update, tmp_path):
    log = shop().with_columns(pl.col("user").replace("u3", "ada@example.com"))
    run, store = make_run(log), tmp_path / "events.sqlite"
    recommender = hgru_gym.Recommender.load(run.path, "cpu", store=store)
    recommender.observe("ada@example.com", "p1", LATER)
    recommender.forget("ada@example.com")
    left = len(run.log.items) - len(events_of(run, "ada@example.com"))
    assert left < len(run.log.items)
    for source in (store, pl.concat([log, rows(("ada@example.com", "p2", 60, "view"))])):
        run = update(run, source)
        assert len(run.log.items) == left
        files = (file for file in run.path.rglob("*") if file.is_file())
        assert not any(b"ada@example.com" in file.read_bytes() for file in files)


def test_one_night_never_makes_later_orders_count_as_sorted(make_run, update):
    def order(user, seconds, items):
        return [(user, item, seconds) for item in items]

    rng, items = np.random.default_rng(0), [f"q{number:02}" for number in range(20)]
    usual, *others = (rng.permutation(items).tolist() for _ in range(5))
    night = [*order("regular", 0, usual), *order("regular", 9000, usual)]
    night += [row for n, own in enumerate(others) for row in order(f"other-{n}", n, own)]
    run = update(make_run(shop()), rows(*night))
    assert events_of(run, "regular") == 2 * usual
    run = update(run, rows(*(row for n in range(20) for row in order(f"s{n}", 100_000, items))))
    assert events_of(run, "s0") != items
    run = update(run, rows(*order("later", 200_000, usual)))
    assert events_of(run, "later") == usual
