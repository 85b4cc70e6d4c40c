"""Timing for the benchmarks."""

import statistics
import time
from collections.abc import Callable

import torch
from lightning import Callback


def now() -> float:
    """The time once any accelerator's queue has drained."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds(call: Callable[[], object], repeats: int = 3, warm_up: bool = True) -> float:
    """The median time of a call."""
    times = []
    for _ in range(repeats + warm_up):
        start = now()
        call()
        times.append(now() - start)
    return statistics.median(times[warm_up:])


class StepTimer(Callback):
    """Times some training steps after a warm-up, and then stops the Trainer."""

    def __init__(self, warm_up: int, steps: int) -> None:
        self.warm_up, self.steps = warm_up, steps

    def on_train_batch_start(self, trainer, module, batch, step):
        if step == self.warm_up:
            self.start = now()
        if step == self.warm_up + self.steps:
            self.rate = self.steps / (now() - self.start)
            trainer.limit_val_batches, trainer.should_stop = 0, True


def product_flops(device: str) -> float:
    """What the matrix product does in a second when its operands fit in cache."""
    size = 512 if device == "cpu" else 8192
    left, right, out = torch.randn(3, size, size, device=device)
    return 2 * size**3 / seconds(lambda: torch.mm(left, right, out=out), 30)


def show(name: str, ours: float, unit: str, **others: float) -> None:
    """Print a rate, and beside it each other rate and how many times that ours is."""
    beside = [f"{key.replace('_', ' ')} {x:,.0f} ({ours / x:.2f}x)" for key, x in others.items()]
    print(f"{name:<56}{ours:>10,.0f} {unit:<11}{'; '.join(beside)}", flush=True)
