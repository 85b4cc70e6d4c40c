"""A/B tests, from the assignment of users to the verdict of `hgru abtest`."""

import json
import os
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient

from hgru_gym.agents.stored import StoredAgent
from hgru_gym.envs.options import EnvOptions
from hgru_gym.recommender.queries import as_datetime
from hgru_gym.recommender.server.abtest import Experiment, abtest, arm_shares, verdict
from hgru_gym.recommender.server.app import create_app
from hgru_gym.recommender.server.worker import ServerSettings
from hgru_gym.runs import DEMO_RUN, Run
from hgru_gym.simulation.comparison import acting, play_episodes
from lightning_modules.cli import main
from tests.recommender.servers import Server

pytestmark = [
    pytest.mark.filterwarnings("ignore::hgru_gym.recommender.UnknownUsersWarning"),
    pytest.mark.filterwarnings("ignore::hgru_gym.recommender.UnknownItemsWarning"),
]
EQUAL = {"a": 0.5, "b": 0.5}


def test_users_are_split_by_the_shares_and_anew_for_each_test():
    shares = arm_shares(["agent", "neutral", "agent"], [7, 2, 1])
    assert shares == {"agent": 0.7, "neutral": 0.2, "agent#3": 0.1}
    one, other = Experiment("one", shares, 0), Experiment("other", shares, 0)
    pairs = Counter((one.arm(str(user)), other.arm(str(user))) for user in range(10_000))
    assert len(pairs) == 9
    for (first, second), count in pairs.items():
        expected = 10_000 * shares[first] * shares[second]
        assert abs(count - expected) < 4 * expected**0.5


def test_a_running_test_keeps_its_split_in_later_releases():
    experiment = Experiment("a-vs-b", EQUAL, 1_800_000_000)
    assert "".join(experiment.arm(str(user)) for user in range(16)) == "aaaaabbbaaaaabab"


def test_the_verdict_weighs_every_measure():
    base = np.random.default_rng(0).poisson(5, (2000, 4)).astype(float)

    def result(other, cap=0.999):
        return verdict({"a": base, "b": other}, EQUAL, 0.05, cap, 1)

    assert result(base + np.array([1, 0, 0, 0]))["winner"] == "b"
    trade_off = result(base + np.array([1, 0, 0, -1]))
    assert trade_off["winner"] is None and trade_off["measures"]["total_value"]["winner"] == "a"
    lost_users = result(base[:1500] + 1)
    assert lost_users["winner"] is None and not lost_users["sizes_match"]
    with_a_bot = np.vstack([base + 1, np.full(4, 1e6)])
    assert result(with_a_bot)["winner"] == "b" and result(with_a_bot, cap=1)["winner"] is None


def test_what_counts_in_a_users_totals(boost_run, store, capsys):
    def start(experiment):
        arms = ["agent", "neutral"]
        settings = ServerSettings(str(boost_run.path), store, arms=arms, experiment=experiment)
        return TestClient(create_app(settings), "http://localhost")

    def at(minute):
        return (datetime(2030, 1, 1, tzinfo=UTC) + timedelta(minutes=minute)).isoformat()

    def show(user, minute):
        body = {"user": user, "at": at(minute), "among": ["item-1", "item-2"]}
        return client.post("/recommend", json=body).json().get("arm")

    def take(user, minute, item, value=None, type=None):
        event = {"user": user, "item": item, "time": at(minute), "value": value, "type": type}
        assert client.post("/events", json=event).json()["stored"] == 1

    with start("first") as client:
        assert main(["abtest", store]) == 1 and "no A/B test" in capsys.readouterr().err
        take("ann", 0, "item-1", 1)  # before her first slate
        arm = show("ann", 1)
        take("ann", 2, "item-1", type="view")  # a click
        take("ann", 3, "item-1", 2, "buy")  # the same click
        take("ann", 4, "item-3", 4)  # not shown
        take("bob", 5, "item-2", 8)  # in no arm
        take("ann", 90, "item-2", 16)  # in a later session
        show("ann", 100)
        take("ann", 101, "item-1", 32)  # a click on the new slate
        show(None, 102)
        take("ann", 500, "item-1", 64)  # after the test
    with start("second") as client:
        show("bob", 600)
        take("bob", 601, "item-2")

    assert main(["abtest", store, "--experiment", "first", "--json"]) == 0
    first = json.loads(capsys.readouterr().out)
    assert first["users"][arm] == sum(first["users"].values()) == 1
    means = {name: x["arms"][arm]["mean"] for name, x in first["measures"].items()}
    assert means == {"clicks": 2, "events": 5, "value": 34, "total_value": 54}
    assert main(["abtest", store]) == 0
    text = capsys.readouterr().out
    assert "Test second" in text and "No winner yet" in text and "value" not in text
    assert main(["abtest", store, "--experiment", "third"]) == 1
    assert "first, second" in capsys.readouterr().err


def test_a_wrong_store_is_refused_and_not_created(tmp_path, capsys):
    assert main(["abtest", str(tmp_path / "typo.sqlite")]) == 1
    assert "no event store" in capsys.readouterr().err and not any(tmp_path.iterdir())


class Shoppers:
    """The users of `HGRU4REC-Sim-v1`, who get their slates from a server and tell it what they do.

    Each episode is a new customer with a logged user's past. Its requests carry its logged time,
    so that the server cannot read the session's future in the run's log.
    """

    def __init__(self, run, post):
        self.pool = EnvOptions.parse(run=run, user="hgru_gym.SimulatedUser", split="test").pool()
        self.log = self.pool.trace.log
        self.numbers = {item: number for number, item in enumerate(self.log.item_ids)}
        self.post = post
        self.totals = defaultdict(lambda: np.zeros(4))  # each customer's clicks and events
        self.arms = {}
        self.unclicked = defaultdict(set)  # the items that each was shown, and has not taken since

    def shop(self, episodes, seed):
        """Play some episodes, and return each one's clicks as the simulator counts them."""
        self.names = np.array([f"customer-{seed + episode}" for episode in range(episodes)])
        return play_episodes(self.pool, self._step, episodes, seed).measures["clicks"]

    def _step(self, simulator, sessions, draws):
        log, slates = self.log, []
        logged = simulator.sessions[sessions.slot.numpy()]
        times = [as_datetime(x).isoformat() for x in log.times[log.session_offsets[logged]]]
        for name, session, time in zip(self.names.tolist(), logged, times, strict=True):
            if name not in self.arms:
                self._tell(name, self._items(session)[0], time, "opening")
            earlier = range(log.user_offsets[log.session_users[session]], session)
            history = [self._items(one) for one in earlier[-20:]]
            answer = self.post("/recommend", {"user": name, "at": time, "history": history})
            assert self.arms.setdefault(name, answer["arm"]) == answer["arm"]
            slates.append([self.numbers[row["item"]] for row in answer["items"]])
        step = simulator.show(sessions, torch.tensor(slates), draws)
        for name, time, slate, item in zip(
            self.names.tolist(), times, slates, step.items.tolist(), strict=True
        ):
            self.unclicked[name].update(slate)
            self.totals[name][:2] += item in self.unclicked[name], item >= 0
            self.unclicked[name].discard(item)
            if item >= 0:
                self._tell(name, log.item_ids[item], time, f"step-{self.totals[name][1]}")
        self.names = self.names[~step.terminated.numpy()]
        return step

    def _items(self, session):
        start, stop = self.log.session_offsets[session : session + 2]
        return [self.log.item_ids[item] for item in self.log.items[start:stop]]

    def _tell(self, name, item, time, id):
        counts = self.post("/events", {"user": name, "item": item, "time": time, "id": id})
        assert counts["stored"] == 1

    def check(self, result):
        """The store's totals must be those that the shoppers counted themselves."""
        assert Counter(result["users"]) == Counter(self.arms.values())
        for arm in set(self.arms.values()):
            own = np.mean([self.totals[name] for name in self.arms if self.arms[name] == arm], 0)
            found = [result["measures"][x]["arms"][arm]["mean"] for x in ("clicks", "events")]
            assert found == pytest.approx(own[:2])


def test_the_store_counts_what_simulated_users_did(boost_run, tmp_path):
    store = str(tmp_path / "events.sqlite")
    settings = ServerSettings(str(boost_run.path), store, arms=["neutral", "agent"])
    with TestClient(create_app(settings), "http://localhost") as client:
        shoppers = Shoppers(boost_run.path, lambda path, x: client.post(path, json=x).json())
        shoppers.shop(12, seed=0)
    shoppers.check(abtest(store))
    assert sum(shoppers.totals.values())[0] > 0


@pytest.mark.slow
def test_the_winner_is_the_arm_that_the_simulator_prefers(tmp_path, capsys):
    run = os.environ.get("HGRU_GYM_RUN") or DEMO_RUN
    agent = StoredAgent.load(Run(run), "agent", torch.device("cpu"))
    options = {"user": "hgru_gym.SimulatedUser", "split": "test", "model": "hgru4rec"}
    options |= {"strategy": agent.env.strategy, "signals": agent.strategy.signals}
    pool = EnvOptions.parse(run=run, **options).pool()
    simulated = {
        arm: play_episodes(pool, acting(policy), 4000, seed=0).measures["clicks"]
        for arm, policy in (("neutral", None), ("agent", agent.act))
    }
    store = str(tmp_path / "events.sqlite")
    with Server(run, store, tmp_path / "log", "--arms", *simulated, workers=2) as server:
        shoppers = Shoppers(run, server.connect())
        served = shoppers.shop(1000, seed=0)
    shoppers.check(abtest(store))
    assert main(["abtest", store]) == 0
    text = capsys.readouterr().out
    print(text)
    assert f"Winner: {max(simulated, key=lambda arm: simulated[arm].mean())}." in text
    # With the same random numbers, each arm earns over HTTP what it does in the simulator.
    for arm, clicks in simulated.items():
        own = np.flatnonzero([one == arm for one in shoppers.arms.values()])
        print(f"{arm}: {served[own].mean():.3f} clicks served, {clicks[own].mean():.3f} simulated")
        assert served[own].mean() == pytest.approx(clicks[own].mean(), rel=0.1)


@pytest.mark.slow
def test_equal_arms_seldom_get_a_winner(tmp_path):
    """Equal arms serve the same slates under any split, so one recording gives many tests."""
    store, looks = str(tmp_path / "events.sqlite"), []
    with Server(DEMO_RUN, store, tmp_path / "log", "--arms", "agent", "agent") as server:
        shoppers = Shoppers(DEMO_RUN, server.connect())
        for batch in range(20):
            shoppers.shop(25, seed=25 * batch)
            shoppers.check(abtest(store))
            looks.append(len(shoppers.totals))
    totals, named = np.array(list(shoppers.totals.values())), []
    for test in range(1000):
        experiment = Experiment(f"test-{test}", EQUAL, 0)
        arms = np.array([experiment.arm(name) for name in shoppers.totals])
        splits = ({arm: totals[:n][arms[:n] == arm] for arm in EQUAL} for n in looks)
        results = (verdict(split, EQUAL, 0.05, 0.999, 0) for split in splits)
        named.append(any(x["winner"] for one in results for x in one["measures"].values()))
    print(f"{np.mean(named):.1%} of tests ever named a winner")
    assert np.mean(named) <= 0.05
