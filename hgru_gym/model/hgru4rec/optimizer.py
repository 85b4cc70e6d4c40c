"""Adagrad whose cost does not grow with the catalogue."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.compiled import compiled


class RowAdagrad(torch.optim.Optimizer):
    """Adagrad that, given a coalesced sparse gradient, reads and writes only its rows."""

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group["lr"], group["weight_decay"])

    def _update(self, parameter: Tensor, grad: Tensor, rate: float, decay: float) -> None:
        state = self.state[parameter]
        if not state:
            state["squares"] = torch.full_like(parameter, 1e-10)
        update = _in_place if parameter.is_cpu else _gathered
        update(parameter.detach(), state["squares"], grad, rate, decay)


def _gathered(weights: Tensor, squares: Tensor, grad: Tensor, rate: float, decay: float) -> None:
    """In torch alone, for an accelerator."""
    if grad.is_sparse:
        rows = grad.indices()[0]
        touched, sums = weights.index_select(0, rows), squares.index_select(0, rows)
        _gathered(touched, sums, grad.values(), rate, decay)
        weights.index_copy_(0, rows, touched)
        squares.index_copy_(0, rows, sums)
    else:
        grad = grad.add(weights, alpha=decay)
        weights.addcdiv_(grad, squares.addcmul_(grad, grad).sqrt(), value=-rate)


def _in_place(weights: Tensor, squares: Tensor, grad: Tensor, rate: float, decay: float) -> None:
    """For the CPU, where gathering rows and scattering them back costs more than the sums."""
    if grad.is_sparse:
        rows, tables = grad.indices()[0].numpy(), (weights, squares, grad.values().contiguous())
    else:
        rows = np.zeros(1, np.int64)
        tables = (weights.view(1, -1), squares.view(1, -1), grad.reshape(1, -1))
    _update_rows(rows, *(table.numpy() for table in tables), np.float32(rate), np.float32(decay))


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
