"""Two stages at once. A stage's operations are too small to keep a second core busy."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback

from hgru_gym._support.threads import using_threads


class _Leash(Callback):
    def __init__(self) -> None:
        self.started, self.cancelled = threading.Event(), threading.Event()

    def on_train_start(self, *_: Any) -> None:
        self.started.set()

    def on_train_batch_start(self, *_: Any) -> None:
        if self.cancelled.is_set():
            raise CancelledError


@contextmanager
def beside(stage: Callable[[Sequence[Callback]], None]) -> Iterator[None]:
    """Run `stage(callbacks)` while the block does, each on half of torch's threads.

    The shares are fixed, so that no result depends on which ends first. If the block fails or is
    interrupted, the stage stops at its next step, and keeps its last whole epoch.
    """
    threads, leash = torch.get_num_threads(), _Leash()

    def work() -> None:
        try:
            with using_threads(threads // 2):
                stage([leash])
        finally:
            leash.started.set()

    with using_threads(threads - threads // 2), ThreadPoolExecutor(1) as pool:
        try:
            working = pool.submit(work)
            # As they start, Trainers put back the global generator that weights are drawn from.
            leash.started.wait()
            if working.done():
                working.result()
            yield
            working.result()
        finally:
            leash.cancelled.set()
