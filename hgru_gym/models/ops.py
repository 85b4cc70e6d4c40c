"""The tensor operations under HGRU4REC: packed sequences, their GRU, and bfloat16 products.

Two fast paths serve training on the CPU:

- torch runs and differentiates each operation of each GRU step on its own. `_Recurrence` takes one
  product and one compiled kernel a step, in each direction, and the weights' gradients in bulk.
- Where the CPU has instructions for it, the large products are taken in bfloat16. Weights, the
  recurrence and all scoring stay in float32. On a Zen 5 core this saves 18% of a step at H = 100.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import PackedSequence

from hgru_gym._support.compiled import compiled
from hgru_gym._support.products import linear
from hgru_gym.data.log import offsets

_MAX_CUDNN_STEPS = 1 << 15  # cuDNN refuses a sequence of 65,536 steps
# oneDNN compiles a kernel for each new shape, which takes longer than running it.
_BFLOAT16_ROW_MULTIPLE = 32
_HALF = np.float32(0.5)
# tanh(x) / x as a ratio of polynomials in x squared, highest power first. It is a minimax fit up
# to the limit, beyond which tanh rounds to 1.
_TANH_LIMIT = np.float32(9)
_TANH_ABOVE = np.array([1.34198304e-08, 2.06612705e-05, 0.00349899664, 0.133839808, 1], np.float32)
_TANH_BELOW = np.array([7.8047334e-07, 0.000329103924, 0.0258902086, 0.467173023, 1], np.float32)
_kernel = compiled(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")


def has_bfloat16() -> bool:
    """Return whether this CPU multiplies bfloat16 matrices in hardware."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def uses_bfloat16(values: Tensor) -> bool:
    """Return whether autocast would take a product of `values` in bfloat16 on the CPU."""
    return values.is_cpu and torch.is_autocast_enabled("cpu")


def as_operand(rows: Tensor, bfloat16: bool, spare: int = 0) -> Tensor:
    """Return `rows` with `spare` more rows of zeros. In bfloat16, pad them to a round number."""
    if bfloat16:
        rows = rows.bfloat16()
        spare += -(len(rows) + spare) % _BFLOAT16_ROW_MULTIPLE
    return pad(rows, (0, 0, 0, spare)) if spare else rows


class Packing:
    """The time-major layout of a `PackedSequence`, for sequences of positive `lengths`.

    The sequences are sorted into slots, longest first.

    Attributes:
        order: [slots] The sequence in each slot.
        batch_sizes: [steps] How many slots are still running at each step.
        steps: [events] The step of each packed event.
        slots: [events] The slot of each packed event.
        lasts: [slots] The packed event that ends each slot.
    """

    def __init__(self, lengths: np.ndarray) -> None:
        self.order = np.argsort(-lengths, kind="stable")
        self.batch_sizes = len(lengths) - np.bincount(lengths).cumsum()[:-1]
        step_starts = offsets(self.batch_sizes)
        self.steps = np.arange(lengths.max()).repeat(self.batch_sizes)
        self.slots = np.arange(lengths.sum()) - step_starts[self.steps]
        self.lasts = step_starts[lengths[self.order] - 1] + np.arange(len(lengths))

    def positions(self, starts: np.ndarray) -> np.ndarray:
        """Return each packed event's index in a flat array whose sequences begin at `starts`."""
        return starts[self.order][self.slots] + self.steps


def run_gru(gru: nn.GRU, inputs: Tensor, batch_sizes: Tensor, first: Tensor) -> Tensor:
    """Return the state [events, H] after each packed input, starting from `first` [slots, H]."""
    if inputs.is_cpu:
        return run_on_cpu(gru, inputs, batch_sizes.tolist(), first)
    return _run_cudnn(gru, inputs, batch_sizes, first)


def run_on_cpu(gru: nn.Module, inputs: Tensor, sizes: list[int], first: Tensor) -> Tensor:
    """Do what `run_gru` does, with the weights of an `nn.GRU` or an `nn.GRUCell`."""
    input_weight, state_weight, input_bias, state_bias = gru.parameters()
    gates = linear(as_operand(inputs, uses_bfloat16(inputs)), input_weight, input_bias)
    # Under autocast the recurrence keeps the weights' precision, as its rounding would add up.
    gates = gates.to(state_weight)
    return _Recurrence.apply(gates, first.to(gates), state_weight, state_bias, sizes)


def _run_cudnn(gru: nn.GRU, inputs: Tensor, batch_sizes: Tensor, first: Tensor) -> Tensor:
    spans = batch_sizes.split(_MAX_CUDNN_STEPS)
    state = first[None]
    parts = []
    # TF32 will do for training, but would make a frozen model's ranks depend on the batch.
    with nullcontext() if next(gru.parameters()).requires_grad else _without_tf32():
        for sizes, part in zip(spans, inputs.split([int(x.sum()) for x in spans]), strict=True):
            state = state[:, : int(sizes[0])].contiguous()
            if sizes[0] == sizes[-1]:
                # A CUDA graph can capture this call, but not the packed one.
                steps, state = gru(part.reshape(len(sizes), -1, part.shape[1]), state)
                parts.append(steps.flatten(0, 1))
            else:
                packed, state = gru(PackedSequence(part, sizes), state)
                parts.append(packed.data)
    return torch.cat(parts)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Keep cuDNN's RNN in float32 for a block, and leave torch's settings as they were.

    A level that inherits its precision reports its parent's, so writing that back would pin it.
    From the top down, a level that still differs holds a value of its own, which can be restored.
    """
    levels: Any = (torch.backends, torch.backends.cudnn, torch.backends.cudnn.rnn)
    with ExitStack() as restore:
        for level in levels:
            if level.fp32_precision != "ieee":
                restore.callback(setattr, level, "fp32_precision", level.fp32_precision)
                level.fp32_precision = "ieee"
        yield


class _Recurrence(torch.autograd.Function):
    """The recurrent half of a GRU, given `gates` = W_i x + b_i for every packed event.

    It overwrites `gates` with r, z and n, in the notation of `torch.nn.GRU`. Any rows after the
    events are padding.
    """

    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, first: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]
    ) -> Tensor:
        from_state = bias.expand(sum(sizes), -1).clone()
        state = first.clone(memory_format=torch.contiguous_format)
        previous, states = (first.new_empty(sum(sizes), first.shape[1]) for _ in range(2))
        arrays = [x.detach().numpy() for x in (gates, from_state, state, previous, states)]
        transposed = weight.T.contiguous() if len(first) > 1 else weight.T
        start = 0
        for size, total in zip(sizes, from_state.split(sizes), strict=True):
            total.addmm_(state[:size], transposed)
            _forward_step(start, size, *arrays)
            start += size
        ctx.save_for_backward(gates, from_state, previous, weight)
        ctx.sizes = sizes
        ctx.bfloat16 = uses_bfloat16(first)
        return states

    @staticmethod
    def backward(ctx: Any, states_grad: Tensor) -> tuple[Tensor | None, ...]:
        gates, from_state, previous, weight = ctx.saved_tensors
        gates_grad = torch.empty_like(gates)
        gates_grad[len(from_state) :] = 0
        from_state_grad = torch.empty_like(from_state)
        state_grad = torch.zeros_like(previous[: ctx.sizes[0]])
        given = (gates, from_state, previous, states_grad.contiguous())
        arrays = [x.detach().numpy() for x in (*given, state_grad, gates_grad, from_state_grad)]
        start = len(from_state)
        for grad in reversed(from_state_grad.split(ctx.sizes)):
            size = len(grad)
            start -= size
            _backward_step(start, size, *arrays)
            state_grad[:size].addmm_(grad, weight)
        weight_grad = as_operand(from_state_grad, ctx.bfloat16).T @ as_operand(
            previous, ctx.bfloat16
        )
        return gates_grad, state_grad, weight_grad.to(weight), from_state_grad.sum(0), None


@_kernel
def _forward_step(
    start: int,
    rows: int,
    gates: np.ndarray,
    from_state: np.ndarray,
    state: np.ndarray,
    previous: np.ndarray,
    states: np.ndarray,
) -> None:
    """Advance the first `rows` of `state` by the events from `start`, and record both states."""
    size = state.shape[1]
    for row in range(rows):
        event = start + row
        gate = gates[event]
        hidden = from_state[event]
        for i in range(2 * size):
            gate[i] = _HALF + _HALF * _tanh(_HALF * (gate[i] + hidden[i]))
        new = gate[2 * size :]
        for i in range(size):
            new[i] = _tanh(new[i] + gate[i] * hidden[2 * size + i])
        for i in range(size):
            previous[event, i] = old = state[row, i]
            states[event, i] = state[row, i] = new[i] + gate[size + i] * (old - new[i])


@_kernel
def _backward_step(
    start: int,
    rows: int,
    gates: np.ndarray,
    from_state: np.ndarray,
    previous: np.ndarray,
    states_grad: np.ndarray,
    state_grad: np.ndarray,
    gates_grad: np.ndarray,
    from_state_grad: np.ndarray,
) -> None:
    """Backpropagate through `_forward_step`. `state_grad` comes from the step after it."""
    size = state_grad.shape[1]
    for row in range(rows):
        event = start + row
        gate = gates[event]
        by_gate = gates_grad[event]
        by_hidden = from_state_grad[event]
        for i in range(size):
            update = gate[size + i]
            new = gate[2 * size + i]
            grad = state_grad[row, i] + states_grad[event, i]
            state_grad[row, i] = grad * update
            grad -= grad * update
            by_gate[size + i] = grad * update * (previous[event, i] - new)
            by_gate[2 * size + i] = grad - grad * new * new
        for i in range(size):
            by_hidden[2 * size + i] = grad = by_gate[2 * size + i] * gate[i]
            by_gate[i] = (grad - grad * gate[i]) * from_state[event, 2 * size + i]
        for i in range(2 * size):
            by_hidden[i] = by_gate[i]


@_kernel
def _tanh(x: np.float32) -> np.float32:
    """Return tanh to float32's precision, in a form that vectorises, which libm's does not."""
    x = _clip(x, _TANH_LIMIT)
    above = below = np.float32(0)
    for i in range(len(_TANH_ABOVE)):
        above = above * (x * x) + _TANH_ABOVE[i]
        below = below * (x * x) + _TANH_BELOW[i]
    return _clip(x * above / below, np.float32(1))


@_kernel
def _clip(x: np.float32, limit: np.float32) -> np.float32:
    return limit if x > limit else -limit if x < -limit else x  # NaN stays NaN
