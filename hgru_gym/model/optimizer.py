"""Adagrad whose cost does not grow with the catalogue."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym.compiled import compiled


class RowAdagrad(torch.optim.Optimizer):
    """Adagrad that, given a coalesced sparse gradient, reads and writes only its rows."""

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()
        for group in self.param_groups:
            self._update(
                [weight for weight in group["params"] if weight.grad is not None],
                group["lr"],
                group["weight_decay"],
            )

    @torch.no_grad()
    def _update(self, parameters: list[Tensor], rate: float, decay: float) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["squares"] = torch.full_like(parameter, 1e-10)
        updates = [(weight, self.state[weight]["squares"], weight.grad) for weight in parameters]
        update = _in_place if all(weight.is_cpu for weight in parameters) else _gathered
        update(updates, rate, decay)


Update = tuple[Tensor, Tensor, Any]  # weights, their summed squares and their gradient


def _gathered(updates: list[Update], rate: float, decay: float) -> None:
    """For an accelerator, where each kernel's launch costs more than its work."""
    touched = [
        (weights[grad.indices()[0]], squares[grad.indices()[0]], grad.values())
        if grad.is_sparse
        else (weights, squares, grad)
        for weights, squares, grad in updates
    ]
    weights, squares, grads = zip(*touched, strict=True)
    grads = torch._foreach_add(grads, weights, alpha=decay)
    torch._foreach_addcmul_(squares, grads, grads)
    torch._foreach_addcdiv_(weights, grads, torch._foreach_sqrt(squares), -rate)
    for (*tables, grad), (*rows, _) in zip(updates, touched, strict=True):
        if grad.is_sparse:
            for table, values in zip(tables, rows, strict=True):
                table.index_copy_(0, grad.indices()[0], values)


def _in_place(updates: list[Update], rate: float, decay: float) -> None:
    """For the CPU, where gathering rows and scattering them back costs more than the sums."""
    for weights, squares, grad in updates:
        if grad.is_sparse:
            rows, tables = grad.indices()[0].numpy(), (weights, squares, grad.values().contiguous())
        else:
            rows = np.zeros(1, np.int64)
            tables = (weights.view(1, -1), squares.view(1, -1), grad.reshape(1, -1))
        arrays = [table.detach().numpy() for table in tables]
        _update_rows(rows, arrays[0], arrays[1], arrays[2], np.float32(rate), np.float32(decay))


@compiled(nogil=True, error_model="numpy")
def _update_rows(
    rows: np.ndarray,
    weights: np.ndarray,
    squares: np.ndarray,
    grads: np.ndarray,
    rate: np.float32,
    decay: np.float32,
) -> None:
    for place, row in enumerate(rows):
        weight, square, grad = weights[row], squares[row], grads[place]
        for index in range(len(grad)):
            slope = grad[index] + decay * weight[index]
            square[index] += slope * slope
            weight[index] -= rate * slope / np.sqrt(square[index])
