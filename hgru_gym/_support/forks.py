"""Lets a forked child use polars, whose thread pool does not survive a fork."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")
_inherited_polars = False
_WORKER = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
try:
    function, arguments = pickle.load(sys.stdin.buffer)
    result = function(*arguments)
except Exception as error:
    result = error
pickle.dump(result, sys.stdout.buffer)
"""


def _note_fork() -> None:
    global _inherited_polars
    _inherited_polars = "polars" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def call_with_polars(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function`, in a new interpreter if this process's polars would hang."""
    if not _inherited_polars:
        return function(*arguments)
    request = pickle.dumps(sys.path) + pickle.dumps((function, arguments))
    result = pickle.loads(subprocess.check_output([sys.executable, "-c", _WORKER], input=request))
    if isinstance(result, Exception):
        raise result
    return result
