"""The library is a guest in its host program: it survives the host's state, and restores it."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hgru_gym._support import devices


def run_python(program, *arguments, **variables):
    """Run `program` in a new interpreter, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_of_a_server_can_use_torch():
    program = """
        import os, signal, torch
        from hgru_gym import Recommender

        torch.set_num_threads(2)
        torch.ones(1 << 20).exp().sum()
        if not os.fork():
            signal.alarm(10)
            torch.ones(1 << 20).exp().sum()
            os._exit(0)
        print(os.wait()[1], torch.get_num_threads())
    """
    assert run_python(program).split() == ["0", "2"]


def test_full_precision_suspends_autocast_in_the_calling_thread_only():
    @devices.full_precision()
    def product():
        return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype

    def under_autocast(enabled):
        with torch.autocast("cpu", enabled=enabled):
            return product(), torch.is_autocast_enabled("cpu")

    choices = [True, False] * 50
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(under_autocast, choices)) == [(torch.float32, on) for on in choices]
