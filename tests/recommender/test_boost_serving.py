import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest
import torch

from hgru_gym import InputError, Recommender
from hgru_gym.agents.networks import make_actor
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.agents.stored import StoredAgent
from hgru_gym.data.log import Split
from hgru_gym.envs.rollouts import actor_policy, rollout
from hgru_gym.envs.settings import EnvSettings, default_settings
from hgru_gym.envs.tensor_env import replays
from hgru_gym.evaluation.stored import stored_ranks
from hgru_gym.evaluation.targets import OPENING
from hgru_gym.models.trace import Trace
from hgru_gym.recommender import Query
from hgru_gym.runs import DEMO_RUN
from hgru_gym.signals.selection import CANDIDATES
from lightning_modules.cli import main
from tests.envs.test_rewards import priced
from tests.signals.small_worlds import model_of, random_sessions, small_trace, timed_log

SESSION = ["i0", "i7", "i1"]
both_splits = pytest.mark.parametrize("forward", [True, False])
pytestmark = pytest.mark.filterwarnings("ignore::hgru_gym.recommender.UnknownUsersWarning")


def random_agent(env=None):
    settings = AgentSettings(env or EnvSettings())
    actor, generator = make_actor(settings, 8), torch.Generator().manual_seed(0)
    for weights in actor.requires_grad_(False).parameters():
        weights.normal_(0, 0.08, generator=generator)
    return StoredAgent(settings, actor, actor)


def recommender_of(forward=True, n_items=60, known=40):
    trace = small_trace(0, n_items, known, forward, "train")
    return Recommender(trace.log, trace.model, random_agent())


def query_before(log, event):
    session = log.session_of_event[event]
    start = log.session_offsets[session]
    at = datetime(1970, 1, 1) + timedelta(microseconds=int(log.times[max(event - 1, start)]))
    items = [log.item_ids[item] for item in log.items[start:event]]
    return Query(log.user_ids[log.session_users[session]], items, at=at)


def served_ranks(recommender, events, **options):
    log, ranks = recommender.log, []
    queries = [query_before(log, event) for event in events]
    answers = map(dict, recommender.recommend_batch(queries, log.n_items, **options))
    for answer, item in zip(answers, log.items[events], strict=True):
        own = answer.get(log.item_ids[item])
        ranks.append(21 if own is None else min(21, sum(x >= own for x in answer.values())))
    return ranks


@pytest.mark.parametrize(("method", "agent"), [("hgru4rec+agent", True), ("hgru4rec", False)])
def test_at_gives_a_runs_stored_ranks_and_openings(boost_run, method, agent):
    log, recommender = boost_run.log, Recommender.load(boost_run.path, "cpu")
    assert not boost_run.metadata("agents/agent")["neutral"]
    sessions = log.sessions("test")
    for events, stored in (
        (log.targets(sessions), stored_ranks(boost_run)),
        (log.session_offsets[sessions], stored_ranks(boost_run, OPENING)),
    ):
        assert (
            served_ranks(recommender, events, agent=agent) == stored[method].clip(max=21).tolist()
        )


@both_splits
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "env",
    [
        EnvSettings(),
        EnvSettings(min_sessions=4),
        EnvSettings(interval=2, carry=True),
        default_settings("memory"),
        EnvSettings("noise", carry=True),
        EnvSettings("noise", carry=True, episode="user", interval=2, min_step=3),
        EnvSettings("memory", carry=True, episode="user"),
        EnvSettings(carry=True, episode="user"),
        EnvSettings("slate"),
        EnvSettings("slate", signals=True),
    ],
    ids=[
        "boost",
        "later",
        "sparser",
        "memory",
        "noise",
        "user",
        "user-memory",
        "user-boost",
        "slate",
        "slate-signals",
    ],
)
def test_at_gives_the_evaluators_ranks_wherever_the_users_past_is_the_same(env, forward, overlap):
    trace, agent = small_trace(3, 60, 40, forward, "train", overlap), random_agent(env)
    log, sessions = trace.log, trace.log.sessions("test")
    played = rollout(replays(trace, sessions, env), actor_policy(agent))
    assert not played.policy.equal(played.neutral)
    openings = played.opening
    events = np.concatenate([log.targets(sessions), log.session_offsets[sessions]])
    ends = log.times[log.session_offsets[1:] - 1]
    # The evaluator settles a user's past when their session starts, and `at` when it is asked.
    owners = log.session_of_event[events]
    asked = log.times[np.maximum(events - 1, log.session_offsets[owners])]
    settled = np.array(
        [
            (np.maximum.accumulate(ends[log.past(session)[0] : session]) < time).sum()
            == log.past_counts[session]
            for session, time in zip(owners, asked, strict=True)
        ]
    )
    assert settled.all() or (overlap and settled.mean() > 0.3)
    served = served_ranks(Recommender(log, trace.model, agent), events[settled])
    assert served == torch.cat([played.policy, openings])[settled].tolist()


def test_the_value_signal_is_served_as_scored_and_explained():
    trace, env = (
        small_trace(3, 60, 40, split="train", overlap=False),
        EnvSettings(value_signal=True),
    )
    log, agent = priced(trace.log), random_agent(env)
    sessions, recommender = log.sessions("test"), Recommender(log, trace.model, agent)
    played = rollout(replays(Trace(trace.model, log), sessions, env), actor_policy(agent))
    assert served_ranks(recommender, log.targets(sessions)) == played.policy.tolist()
    recommender.observe("u1", "brand-new", datetime.now(UTC))
    item, score = recommender.recommend("u1", ["brand-new"])[0]
    parts = recommender.explain("u1", ["brand-new"], item=item)
    assert parts["item_value"] and sum(parts.values()) == pytest.approx(score)


def test_sessions_that_overlapped_in_the_past_leave_the_evaluators_state():
    trace = small_trace(3, 60, 40, split="train")
    log, recommender = trace.log, Recommender(trace.log, trace.model, None)
    assert (log.past_counts < log.session_numbers).any()
    for session, start in enumerate(log.session_offsets[:-1]):
        answer = dict(recommender.recommend_batch([query_before(log, start)], 40)[0])
        scores = trace.model.catalogue.scores(trace.starts(np.array([session]))[0])[0].tolist()
        assert answer == pytest.approx(dict(zip(log.item_ids, scores, strict=False)), abs=1e-4)


@both_splits
def test_it_knows_the_whole_log_and_with_at_no_later_test_session(forward):
    sessions = random_sessions(0, 60, forward)
    others = [
        (user, split, times + 3, 59 - items) if split == Split.TEST else (user, split, times, items)
        for user, split, times, items in sessions
    ]
    ours, theirs = (
        Recommender(timed_log(one, 60, forward), model_of(40, 0, "train"), random_agent())
        for one in (sessions, others)
    )
    queries = [Query(user, items) for user in (None, *ours.log.user_ids) for items in ([], SESSION)]
    for pair in zip(ours.recommend_batch(queries), theirs.recommend_batch(queries), strict=True):
        assert pair[0] != pair[1]
    late = [replace(query, at=datetime.now(UTC)) for query in queries]
    assert ours.recommend_batch(late) == ours.recommend_batch(queries)
    at = query_before(
        ours.log, min(ours.log.events(ours.log.sessions("test")), key=ours.log.times.item)
    ).at
    early = [replace(query, at=at) for query in queries]
    # Afresh, as states that were kept from another batch were rounded differently.
    ours, theirs = (Recommender(one.log, one.model, one.agent) for one in (ours, theirs))
    assert ours.recommend_batch(early, 30) == theirs.recommend_batch(early, 30)


def test_the_models_other_items_follow_the_candidates_and_seen_ones_can_be_left_out():
    recommend = recommender_of(n_items=400, known=300).recommend
    answer, alone = (
        [item for item, _ in recommend("u3", SESSION, 999, agent=agent)] for agent in (True, False)
    )
    assert len(alone) == 300 and set(alone) < set(answer) and len(set(answer)) == len(answer)
    others = [item for item in alone if item not in answer[:CANDIDATES]]
    assert answer[CANDIDATES:][: len(others)] == others
    log = recommend.__self__.log
    assert set(answer) == {*alone, *(log.item_ids[item] for item in log.items)}
    unseen = [item for item, _ in recommend("u3", SESSION, 999, exclude_seen=True)]
    assert [item for item in unseen if item in alone] == [
        item for item in answer if item in alone and item not in SESSION
    ]


@pytest.mark.parametrize("at", [None, datetime.fromtimestamp(75, UTC)])
@pytest.mark.parametrize("items", [[], SESSION, ["i55"]])
def test_new_users_and_later_sessions(items, at):
    recommender = recommender_of()

    def answer(user, **options):
        return recommender.recommend(user, items, 60, at=at, **options)

    assert answer("stranger") == answer(None) != answer("u3")
    assert answer("u3") != answer("u3", agent=False)
    for user in ("stranger", "u3"):
        before, with_history = answer(user), answer(user, history=[["i9", "i58"]])
        assert before == answer(user) != with_history
        assert "i58" in dict(with_history)
        recommender.add_sessions(user, [["i9", "i58"]])
        assert answer(user) == with_history


def test_batches_threads_zones_and_the_default_device_change_no_answer():
    moment = datetime.fromtimestamp(75, UTC)
    times = [None, moment.replace(tzinfo=None), moment.astimezone(timezone(timedelta(hours=5)))]
    queries = [Query(f"u{user}", SESSION[: user % 4], at=at) for user in range(9) for at in times]
    first, shared = recommender_of(), recommender_of()
    with torch.device("meta"):
        alone = [first.recommend_batch([query])[0] for query in queries]
    assert alone[1::3] == alone[2::3] != alone[::3]
    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(shared.recommend_batch, [queries] * 4))
    for batch in batches:
        for answer, wanted in zip(batch, alone, strict=True):
            assert dict(answer) == pytest.approx(dict(wanted), abs=0.02)


def test_at_must_be_a_datetime_and_needs_event_times():
    for at in ("2024-05-01", 0, 1_700_000_000):
        with pytest.raises(InputError, match="must be a datetime"):
            recommender_of().recommend(at=at)
    old = Recommender.load(Path(__file__).parents[1] / "stored" / "format_1")
    with pytest.raises(InputError, match="each event's time"):
        old.recommend(at=datetime.now(UTC))


def test_the_command_takes_at_as_a_flag_and_as_a_key(boost_run, tmp_path, capsys):
    log, batch = boost_run.log, tmp_path / "queries.jsonl"
    query = query_before(log, log.targets(log.sessions("test"))[-1])
    recommender = Recommender.load(boost_run.path)
    wanted = [recommender.recommend(query.user, query.items, at=at) for at in (query.at, None)]
    assert wanted[0] != wanted[1]
    command = ["recommend", str(boost_run.path)]
    assert (
        main([*command, "--user", query.user, "--at", str(query.at), "--items", *query.items]) == 0
    )
    assert capsys.readouterr().out == "".join(f"{item}\t{x:.4f}\n" for item, x in wanted[0])
    rows = [{"user": query.user, "items": query.items, "at": at} for at in (f"{query.at}Z", None)]
    batch.write_text("\n".join(map(json.dumps, rows)))
    assert main([*command, "--batch", str(batch)]) == 0
    for line, answer in zip(capsys.readouterr().out.splitlines(), wanted, strict=True):
        assert dict(json.loads(line)["recommendations"]) == pytest.approx(dict(answer), abs=1e-5)
    batch.write_text('{}\n{"at": 1700000000}')
    for flags, cause in (
        (["--at", "yesterday"], "--at must be"),
        (["--at", "1701011200000"], "--at must be"),
        (["--batch", str(batch)], "query 2 of"),
        (["--batch", str(batch), "--at", "2024-05-01"], "leave"),
    ):
        assert main([*command, *flags]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("k", [1, 5, 90])
def test_the_best_of_the_candidates_are_the_best_of_the_whole_ranking(k):
    recommender = Recommender.load(DEMO_RUN)
    for user in recommender.log.user_ids[:8]:
        whole = recommender.recommend(user, ["item-3"], recommender.log.n_items)
        left_out = [item for item, _ in whole[1:24:2]]
        rest = [score for item, score in whole if item not in left_out]
        best = recommender.recommend(user, ["item-3"], k, exclude=left_out)
        assert [score for _, score in best] == rest[:k] and set(best) <= set(whole)
