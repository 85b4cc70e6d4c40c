"""Serving and the envs work in, and leave alone, whatever program they are part of."""

import gc
import pickle
import subprocess
import sys
import tracemalloc
import warnings
from contextlib import contextmanager
from datetime import UTC, datetime

import gymnasium as gym
import pytest
import torch

from hgru_gym import InputError, Recommender, evaluate_policy
from hgru_gym.recommender import UnknownUsersWarning
from tests.envs.sameness import assert_same

NOW = datetime(2030, 1, 1, tzinfo=UTC)
FORK = """
import os, signal, sys, torch
from datetime import datetime
from hgru_gym import InputError, Recommender

run, path = sys.argv[1:]
first = Recommender.load(run)
first.observe("ann", "item-1", datetime(2030, 1, 1))
first.save(path)
served = Recommender.load(run, observed=path)
torch.set_num_threads(2)
torch.ones(1 << 22).exp().sum()  # starts OpenMP's pool, as a large model would
if not os.fork():
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(120)
    torch.ones(1 << 22).exp().sum()
    served.observe("bob", "item-2", datetime(2030, 1, 2))
    served.save(path)
    again = Recommender.load(run, observed=path)
    print(len(served.recommend_frame(2, ["ann", "bob"])), again.knows("bob"))
    try:
        Recommender.load(run, observed=path + ".absent")
    except InputError as error:
        print("check the path" in str(error), flush=True)
    os._exit(0)
sys.exit(os.wait()[1] != 0)
"""


def test_a_forked_child_recommends_saves_and_loads(boost_run, tmp_path):
    command = [sys.executable, "-c", FORK, boost_run.path, tmp_path / "events.parquet"]
    assert subprocess.check_output(command, text=True) == "4 True\nTrue\n"


@contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


hosts = pytest.mark.parametrize("host", [default_float64, lambda: torch.autocast("cpu")])


@hosts
@pytest.mark.parametrize("strategy", ["gate", "memory", "boost", "item"])
@pytest.mark.parametrize("name", ["HGRU4REC-v0", "HGRU4REC-Sim-v1"])
def test_an_env_ignores_the_hosts_precision(host, name, strategy, boost_run):
    def play():
        envs = gym.make_vec(name, 3, run=boost_run.path, strategy=strategy, render_mode="ansi")
        envs.action_space.seed(0)
        results = [envs.reset(seed=0), *(envs.step(envs.action_space.sample()) for _ in range(4))]
        results.append(envs.render())
        envs.close()
        return results

    with host():
        theirs = play()
    gc.collect()
    assert_same(theirs, play())


@hosts
@pytest.mark.parametrize("fixture", ["tiny_run", "boost_run"])
def test_serving_and_scoring_ignore_the_hosts_precision(host, fixture, request):
    run = request.getfixturevalue(fixture)

    def ask():
        recommender = Recommender.load(run.path)
        recommender.observe("user-1", "item-5", NOW)
        return [
            recommender.recommend("user-1", ["item-1", "item-2"], 50),
            recommender.explain("user-1", ["item-1"], item="item-2"),
            evaluate_policy(lambda seen: seen[:, :16], "HGRU4REC-v0", run=run.path)["policy"],
        ]

    with host():
        theirs = ask()
    assert theirs == ask()


def test_warnings_about_unknown_ids_take_no_lasting_memory(tiny_run):
    recommender, shown = Recommender.load(tiny_run.path), []
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        warnings.showwarning = lambda message, kind, file, *_: shown.append(file)
        recommender.add_sessions("ann", [["same"]])
        tracemalloc.start()
        for number in range(6000):
            recommender.add_sessions("ann", [[f"{number:01000}"]])
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert len(shown) == 6001 and set(shown) == {__file__} and held < 2_000_000


def test_bytes_that_are_not_text_are_refused(tiny_run):
    recommender = Recommender.load(tiny_run.path)
    for call in (
        lambda: recommender.recommend(b"\xff"),
        lambda: recommender.observe("a", b"\xff", NOW),
    ):
        with pytest.raises(InputError, match="not UTF-8"):
            call()
    with pytest.warns(UnknownUsersWarning):
        recommender.recommend("é".encode())


@pytest.mark.parametrize("fixture", ["tiny_run", "boost_run"])
def test_a_recommender_pickles_with_what_it_has_observed(fixture, request):
    ours = Recommender.load(request.getfixturevalue(fixture).path)
    ours.observe("ann", "brand-new", NOW)
    ours.recommend("ann", ["item-1"])
    theirs = pickle.loads(pickle.dumps(ours))
    for recommender in (ours, theirs):
        recommender.observe("ann", "item-3", NOW)
    assert theirs.recommend("ann", ["brand-new"], 200) == ours.recommend("ann", ["brand-new"], 200)
