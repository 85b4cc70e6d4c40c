import gc
import shutil
from functools import lru_cache

import numpy as np
import pytest

from hgru_gym.evaluation import statistics
from hgru_gym.runs import Run
from lightning_modules.pipeline import run_pipeline
from tests.support import BOOST, FORWARD, QUIET, RANKER, TINY, tiny_log


def pytest_collection_modifyitems(items):
    """Start the longest file first, so that no worker is left to run it alone at the end."""
    items.sort(key=lambda item: item.path.name != "test_accuracy.py")


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A whole, small run on a synthetic log. Tests must not change it: see `run_copy`."""
    path = tmp_path_factory.mktemp("tiny") / "run"
    run_pipeline(tiny_log(), path, TINY, fitter=QUIET)
    return Run(path)


@pytest.fixture(scope="session")
def forward_run(tmp_path_factory):
    """The twin of `tiny_run` under the forward split."""
    path = tmp_path_factory.mktemp("forward") / "run"
    run_pipeline(tiny_log(), path, FORWARD, fitter=QUIET)
    return Run(path)


@pytest.fixture(scope="session")
def boost_run(tmp_path_factory):
    """A small run with the forward split, `boost` and groups."""
    path = tmp_path_factory.mktemp("boost") / "run"
    run_pipeline(tiny_log(), path, BOOST, fitter=QUIET)
    return Run(path)


@pytest.fixture(scope="session")
def ranker_run(boost_run, tmp_path_factory):
    """A small run of the defaults, with the models of `boost_run`."""
    run = Run(shutil.copytree(boost_run.path, tmp_path_factory.mktemp("ranker") / "run"))
    for path in (run.file("agents/agent"), run.path / "config.json", *run.path.glob("ranks/*+*")):
        path.unlink()
    run_pipeline(run.path, run.path, RANKER, fitter=QUIET)
    return Run(run.path)


@pytest.fixture(scope="session", autouse=True)
def cached_p_values():
    """SciPy's overhead is half the cost of a small report, and tests rewrite the same reports."""
    plain = statistics.signed_rank_p
    cached = lru_cache(50_000)(lambda data: plain(np.frombuffer(data)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statistics, "signed_rank_p", lambda gains: cached(gains.tobytes()))
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Keep the imported libraries out of collections, which took a third of a small run's time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_allowed_imports(monkeypatch):
    monkeypatch.setenv("HGRU_GYM_ALLOW_IMPORTS", "")


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    return Run(shutil.copytree(tiny_run.path, tmp_path / "copy"))
