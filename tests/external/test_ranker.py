import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import hgru_gym
from hgru_gym import InputError, evaluate_ranker
from hgru_gym.evaluation.stored import stored_ranks
from hgru_gym.recommender.queries import microseconds
from hgru_gym.runs import DEMO_RUN
from lightning_modules.baseline_search import fitter
from lightning_modules.cli import main
from lightning_modules.pipeline import run_pipeline
from tests.baselines.small_logs import forward_log
from tests.recommender.test_boost_serving import query_before
from tests.support import BOOST, QUIET, tiny_log


def last_item(queries, k):
    return [query.items[-1:] for query in queries]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_our_rules_as_a_ranker_get_the_baselines_ranks(run):
    log, chosen = run.log, run.metadata("ranks/rules")["chosen"]
    targets = log.targets(log.sessions("test"))
    table = fitter("rules", log, log.sessions("train"))(chosen).scores(targets).toarray()
    asked = (query_before(log, target) for target in targets)
    rows = {
        (q.user, microseconds(q.at), *q.items): row for q, row in zip(asked, table, strict=True)
    }

    def ranker(queries, k):
        found = (rows[q.user, microseconds(q.at), *q.items] for q in queries)
        return [{log.item_ids[item]: row[item] for item in np.flatnonzero(row)} for row in found]

    found = evaluate_ranker(ranker, run=run.path, name="my rules")
    ranks, results = pl.read_parquet(run.path / "ranks.parquet"), run.read_json("results.json")
    theirs, ours = (ranks.filter(method=name).drop("method") for name in ("my rules", "rules"))
    assert theirs.equals(ours) and 0 < ours["rank"].null_count() < len(ours)
    assert found["ranker"] == results["test"]["my rules"]
    # Lists may break a tie otherwise.
    assert found["ranker"]["all"] == pytest.approx(results["test"]["rules"]["all"], rel=1e-3)
    assert found["against"].keys() == results["test"].keys() - {"my rules"}
    served = results["paired"][results["served"]]
    assert served["my rules"]["all"] == served["rules"]["all"]
    lead = found["against"][results["served"]]["all"]["ndcg@10"]
    assert lead["low"] == pytest.approx(-served["rules"]["all"]["ndcg@10"]["high"])


def test_a_recommender_as_a_ranker_gets_the_served_ranks(run):
    recommender = run.recommender("cpu")

    def ranker(queries, k):
        answers = recommender.recommend_batch([replace(one, history=()) for one in queries], k)
        return [np.array([item for item, _ in answer]) for answer in answers]

    evaluate_ranker(ranker, run, "served", openings=True, chronological=False)
    for key in ("ranks", "opening"):
        ranks = stored_ranks(run, key)
        assert ranks["served"].tolist() == ranks["hgru4rec+agent"].tolist()


@pytest.mark.parametrize("chronological", [True, False])
def test_no_query_so_far_shows_a_target_that_is_being_asked_for(boost_run, tmp_path, chronological):
    log = forward_log(0)  # its sessions overlap, and its times tie
    # Each event is an item of its own, so that an id says which event was shown.
    events = np.arange(len(log.items), dtype=np.int32)
    log = replace(log, items=events, item_ids=list(map(str, events)))
    run = hgru_gym.Run.create(tmp_path, log, {}, boost_run.data_settings)
    shown, asked, sizes = set(), [], []

    def ranker(queries, k):
        shown.update(int(x) for one in queries for part in (*one.history, one.items) for x in part)
        latest = max(microseconds(one.at) for one in queries)
        for query in queries:
            target = int(query.items[-1]) + 1
            session = log.session_of_event[target]
            assert target not in shown
            assert not chronological or max(latest, *log.times[list(shown)]) <= log.times[target]
            assert query.user == log.user_ids[log.session_users[session]]
            assert query.items == list(map(str, range(log.session_offsets[session], target)))
            past = [list(map(str, log.session_items(one))) for one in range(*log.past(session))]
            assert query.history == past
            asked.append(target)
        sizes.append(len(queries))
        return [[0, int(one.items[-1]) + 1.0] for one in queries]

    found = evaluate_ranker(ranker, run, chronological=chronological)
    assert sorted(asked) == log.targets(log.sessions("test")).tolist() and max(sizes) > 1
    assert found["ranker"]["all"]["mrr@5"] == 0.5


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda queries: None, "an answer for each"),
        (lambda queries: [[]] * (len(queries) + 1), "an answer for each"),
        (lambda queries: ["item-1"] * len(queries), "list of item ids"),
        (lambda queries: [None] * len(queries), "list of item ids"),
        (lambda queries: [{"item-1", "item-2"}] * len(queries), "list of item ids"),
        (lambda queries: [[("item-1", "high")]] * len(queries), "list of item ids"),
        (lambda queries: [[3, 4]] * len(queries), "which the run lacks"),
        (lambda queries: [["item-1", "item-1"]] * len(queries), "twice"),
        (lambda queries: [{"item-1": np.nan}] * len(queries), "finite"),
        (lambda queries: [[("item-1", 1), ("item-2", 2)]] * len(queries), "fall along"),
        (lambda queries: 1 / 0, "division"),
    ],
)
def test_a_ranker_that_fails_late_leaves_the_run_as_it_was(run, answer, message):
    before, calls = contents(run.path), iter(range(10_000))

    def ranker(queries, k):
        return last_item(queries, k) if next(calls) < 20 else answer(queries)

    with pytest.raises((InputError, ZeroDivisionError), match=message):
        evaluate_ranker(ranker, run, "ours")
    assert contents(run.path) == before


def test_names_of_built_in_methods_and_the_demo_are_refused(run):
    before = contents(run.path)
    for name in ("rules", "VSTAN", "Hgru4Rec", "hgru4rec+agent", "rules ", "", "a\nb", "x" * 61, 3):
        with pytest.raises(InputError, match="name"):
            evaluate_ranker(last_item, run, name)
    with pytest.raises(InputError, match="demo"):
        evaluate_ranker(last_item, DEMO_RUN, "ours")
    assert contents(run.path) == before


def test_an_added_method_stays_text_and_lasts_until_it_is_removed(run):
    name, before = "../../<script>w/o</script>", contents(run.path.parent)
    evaluate_ranker(lambda queries, k: [[]] * len(queries), run, name, chronological=False)
    figures = evaluate_ranker(last_item, run, name, chronological=False)["ranker"]
    (new,) = contents(run.path.parent).keys() - before.keys()
    assert new.parent == run.path / "ranks" and figures["all"]["recall@5"] > 0
    assert main(["evaluate", str(run.path), "--device", "cpu"]) == 0
    assert run_pipeline(tiny_log(), run.path, BOOST, fitter=QUIET)["test"][name] == figures
    page = (run.path / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;w/o" in page
    with pytest.raises(InputError, match="no added method"):
        run.remove_method("rules")
    run.remove_method(name)
    assert name not in run.results()["method"] and not new.exists()


def test_a_run_of_format_1_takes_a_ranker(tmp_path):
    stored = Path(__file__).parents[1] / "stored/format_1"
    run = hgru_gym.Run(shutil.copytree(stored, tmp_path / "run"))
    lead = evaluate_ranker(last_item, run, "ours")["against"]["rules"]["all"]
    assert "ndcg@20" in lead and "ndcg@50" not in lead
    assert run.events()["time"].is_null().all()


def test_events_are_the_logs_rows_before_the_test_sessions(run):
    train, test = run.events(), run.events("test")
    assert train["time"].max() < test["time"].min() and len(train) + len(test) == len(run.log.items)
    targets = test.filter(pl.int_range(pl.len()).over("user", "session") > 0).drop("time")
    ranks = pl.read_parquet(run.path / "ranks.parquet").filter(method="rules")
    assert targets.equals(ranks.select(targets.columns))
