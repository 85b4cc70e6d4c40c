import os
import resource
import subprocess
import sys
import threading

import pytest
import torch

from hgru_gym._support import threads
from hgru_gym._support.threads import one_thread, sharing_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("cores", [1, 2])
def test_threads_sleep_only_when_cores_are_short_and_give_the_same_sums(monkeypatch, cores):
    looks = threading.Semaphore(0)

    def available(done):
        looks.release()
        done.wait(0.05)
        return cores

    monkeypatch.setattr(threads, "_available_cores", available)
    values, python_threads = torch.rand(100_000), threading.active_count()
    expected, operations = values.sum(), 300
    with sharing_cores():
        assert looks.acquire(timeout=30) and looks.acquire(timeout=30)
        assert threading.active_count() - python_threads == (2 if cores == 1 else 1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        for _ in range(operations):
            assert values.sum() == expected
            sum(range(5000))  # serial work, far shorter than a spin
        sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before
    assert cores == 2 or sleeps > operations / 2
    assert (torch.get_num_threads(), threading.active_count()) == (2, python_threads)


def test_a_core_that_another_process_takes_is_not_available():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            assert threads._available_cores(threading.Event()) < 0.5
        finally:
            loop.kill()
            os.sched_setaffinity(0, cores)


def test_a_users_own_policy_wins(monkeypatch):
    monkeypatch.setitem(os.environ, "OMP_WAIT_POLICY", "ACTIVE")
    before = threading.active_count()
    with sharing_cores():
        assert threading.active_count() == before


def test_one_thread_gives_the_others_back_after_an_error():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with pytest.raises(ValueError, match="inside 1"), one_thread():
            raise ValueError(f"inside {torch.get_num_threads()}")
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
