"""Matrix products through oneDNN, which on AMD's processors is twice as fast as torch's default."""

from typing import Any

import torch
from torch import Tensor, nn

_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_MIN_MULTIPLICATIONS = 3_000_000  # a smaller product does not repay oneDNN's cost per call


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `torch.nn.functional.linear` does. Each new shape takes 0.5 ms to compile."""
    is_large = inputs.numel() * len(weight) >= _MIN_MULTIPLICATIONS
    is_plain = inputs.is_cpu and inputs.dtype == torch.float32
    if not (_HAS_ONEDNN and is_large and is_plain) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(inputs, weight, bias)
    if torch.is_grad_enabled() and (inputs.requires_grad or weight.requires_grad):
        return _Product.apply(inputs, weight, bias)
    return _product(inputs, weight, bias)


class Linear(nn.Linear):
    """A float32 layer, whatever the host program's default dtype is, that calls `linear`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, dtype=torch.float32)

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not weight.T.is_contiguous():  # other strides would take oneDNN's slow reference path
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        of_inputs, of_weight, of_bias = ctx.needs_input_grad
        return (
            _product(grad, weight.T) if of_inputs else None,
            _product(rows.T, inputs.flatten(0, -2).T) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )
