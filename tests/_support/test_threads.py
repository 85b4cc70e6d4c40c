import os
import resource
import sys
import threading

import pytest
import torch

from hgru_gym._support.threads import sleeping_threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_threads_sleep_between_operations_and_give_the_same_sums():
    values, python_threads = torch.rand(100_000), threading.active_count()
    expected, operations = values.sum(), 300
    with sleeping_threads():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        for _ in range(operations):
            assert values.sum() == expected
            sum(range(5000))  # serial work, far shorter than a spin
        sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before
    assert sleeps > operations / 2
    assert (torch.get_num_threads(), threading.active_count()) == (2, python_threads)


def test_a_users_own_policy_wins(monkeypatch):
    monkeypatch.setitem(os.environ, "OMP_WAIT_POLICY", "ACTIVE")
    before = threading.active_count()
    with sleeping_threads():
        assert threading.active_count() == before
