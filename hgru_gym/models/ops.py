"""The tensor operations under HGRU4REC: packed sequences, their GRU, and bfloat16 products.

Two fast paths serve training on the CPU:

- torch differentiates each step of a GRU on its own. `_Recurrence` keeps only the sequential part
  in the time loop, and takes gate derivatives and weight gradients in bulk. With torch's own
  backward pass, a default training step on Online Retail takes 1.1 to 1.2 times the CPU time.
- Where the CPU has instructions for it, the large products are taken in bfloat16. Weights, the
  recurrence and all scoring stay in float32. On a Zen 5 core this saves 18% of a step at H = 100.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from torch.nn.utils.rnn import PackedSequence

from hgru_gym._support.compiled import compiled
from hgru_gym.data.log import offsets

_MAX_CUDNN_STEPS = 1 << 15  # cuDNN refuses a sequence of 65,536 steps
# oneDNN compiles a kernel for each new shape, which takes longer than running it.
_BFLOAT16_ROW_MULTIPLE = 32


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
    if not inputs.is_cpu:
        return _run_cudnn(gru, inputs, batch_sizes, first)
    input_weight, state_weight, input_bias, state_bias = gru.parameters()
    gates = linear(as_operand(inputs, uses_bfloat16(inputs)), input_weight, input_bias)
    # Under autocast the recurrence keeps the weights' precision, as its rounding would add up.
    gates = gates[: len(inputs)].to(state_weight)
    return _Recurrence.apply(gates, first.to(gates), state_weight, state_bias, batch_sizes.tolist())


def run_single(gru: nn.GRU, inputs: Tensor, first: Tensor) -> Tensor:
    """Return the state after each of one sequence's `inputs`, on the CPU and with no gradient.

    For a single row, torch's GRU spends most of its time starting its kernels. This saves a fifth
    of a `recommend` call for a session of a dozen events.
    """
    input_weight, state_weight, input_bias, state_bias = gru.parameters()
    gates = linear(inputs, input_weight, input_bias)
    arrays = (part.numpy() for part in (gates, first[0], state_weight, state_bias))
    return torch.from_numpy(_single_recurrence(*arrays))


@compiled(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def _single_recurrence(
    gates: np.ndarray, state: np.ndarray, weight: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    size, one = len(state), np.float32(1)
    states, hidden = np.empty((len(gates), size), np.float32), np.empty_like(bias)
    for step, new in enumerate(gates):
        for row in range(3 * size):
            total = bias[row]
            for column in range(size):
                total += weight[row, column] * state[column]
            hidden[row] = total
        opened = one / (one + np.exp(-new[: 2 * size] - hidden[: 2 * size]))
        candidate = np.tanh(new[2 * size :] + opened[:size] * hidden[2 * size :])
        states[step] = state = candidate + opened[size:] * (state - candidate)
    return states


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
    """The recurrent half of a GRU, given `from_input` = W_i x + b_i for every packed event.

    In the notation of `torch.nn.GRU`, `resets` are r, `updates` are z, `candidates` are n, and
    `hidden` is W_hn h + b_hn.
    """

    @staticmethod
    def forward(
        ctx: Any, from_input: Tensor, first: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]
    ) -> Tensor:
        size = first.shape[1]
        from_state = bias.repeat(len(from_input), 1)
        gates = from_state[:, : 2 * size].add_(from_input[:, : 2 * size])
        candidates = from_input[:, 2 * size :].clone()
        states = torch.empty_like(candidates)
        transposed = weight.T.contiguous()
        columns = (from_state, gates, *from_state.chunk(3, 1), candidates, states)
        state = first
        previous = []
        for total, gate, reset, update, hidden, candidate, out in zip(
            *(column.split(sizes) for column in columns), strict=True
        ):
            state = state[: len(out)]
            previous.append(state)
            total.addmm_(state, transposed)
            gate.sigmoid_()
            candidate.addcmul_(reset, hidden).tanh_()
            state = torch.lerp(candidate, state, update, out=out)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(from_state, candidates, torch.cat(previous), weight)
            ctx.sizes = sizes
            ctx.bfloat16 = uses_bfloat16(first)
        return states

    @staticmethod
    def backward(ctx: Any, state_grad: Tensor) -> tuple[Tensor | None, ...]:
        from_state, candidates, previous, weight = ctx.saved_tensors
        sizes = ctx.sizes
        resets, updates, hidden = from_state.chunk(3, 1)

        # The new state's derivative by each gate's input, for all events at once.
        renewals = 1 - updates
        by_candidate = torch.ops.aten.tanh_backward(renewals, candidates)
        gate_grad = torch.empty_like(from_state)
        by_reset, by_update, by_hidden = gate_grad.chunk(3, 1)
        torch.mul(by_candidate, resets, out=by_hidden)
        torch.mul(by_hidden, hidden, out=by_reset).addcmul_(by_reset, resets, value=-1)
        torch.sub(previous, candidates, out=by_update).mul_(updates).mul_(renewals)

        # The time loop multiplies in each state's gradient, and passes it to the step before.
        first_grad = torch.zeros_like(previous[: sizes[0]])
        state_grad = state_grad.clone()
        grads = state_grad.split(sizes)
        columns = (grads, gate_grad.split(sizes), updates.split(sizes), (first_grad, *grads[:-1]))
        for grad, gate, update, earlier_grad in reversed(list(zip(*columns, strict=True))):
            gate.view(len(gate), 3, -1).mul_(grad[:, None])
            earlier_grad[: len(grad)].addcmul_(grad, update).addmm_(gate, weight)

        weight_grad = as_operand(gate_grad, ctx.bfloat16).T @ as_operand(previous, ctx.bfloat16)
        bias_grad = gate_grad.sum(0)
        # The input's share of the candidate does not pass through the reset gate.
        torch.mul(by_candidate, state_grad, out=by_hidden)
        return gate_grad, first_grad, weight_grad.to(weight), bias_grad, None
