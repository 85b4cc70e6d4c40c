"""Adagrad whose cost does not grow with the catalogue."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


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

    @torch.no_grad()
    def _update(self, parameter: Tensor, grad: Tensor, rate: float, decay: float) -> None:
        state = self.state[parameter]
        if not state:
            state["squares"] = torch.full_like(parameter, 1e-10)
        weights, squares = parameter, state["squares"]
        rows = grad.indices()[0] if grad.is_sparse else None
        if rows is not None:
            grad = grad.values()
            weights, squares = weights.index_select(0, rows), squares.index_select(0, rows)
        if decay:
            grad = grad.add(weights, alpha=decay)
        weights.addcdiv_(grad, squares.addcmul_(grad, grad).sqrt(), value=-rate)
        if rows is not None:
            parameter.index_copy_(0, rows, weights)
            state["squares"].index_copy_(0, rows, squares)
