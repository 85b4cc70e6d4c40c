"""torch's GRU over packed sequences, with a backward pass suited to the CPU.

On the CPU torch differentiates each time step on its own. Here the time loop holds only what is
sequential, and gate derivatives and weight gradients are taken in bulk. That saves 14% of a
default training step on Online Retail: 18 ms against 21, on one thread.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from hgru_gym.model.training.products import is_rounding, operand

_MOST_FUSED_STEPS = 1 << 15  # cuDNN refuses a sequence of 65,536 steps


def run_gru(gru: nn.GRU, inputs: Tensor, batch_sizes: Tensor, first: Tensor) -> Tensor:
    """The state [events, H] after each packed input, starting from `first` [slots, H]."""
    if not inputs.is_cpu:
        return _fused(gru, inputs, batch_sizes, first)
    input_weight, state_weight, input_bias, state_bias = gru.parameters()
    gates = nn.functional.linear(operand(inputs, is_rounding(inputs)), input_weight, input_bias)
    # Under autocast the recurrence keeps the weights' precision, as its rounding would add up.
    gates, first = gates[: len(inputs)].to(state_weight.dtype), first.to(state_weight.dtype)
    return _Recurrence.apply(gates, first, state_weight, state_bias, batch_sizes.tolist())


def _fused(gru: nn.GRU, inputs: Tensor, batch_sizes: Tensor, first: Tensor) -> Tensor:
    spans = batch_sizes.split(_MOST_FUSED_STEPS)
    weight = next(gru.parameters())
    state, parts = first[None], []
    # TF32 will do for training, but would make a frozen model's ranks depend on the batch.
    with nullcontext() if weight.requires_grad else _without_tf32():
        for sizes, part in zip(spans, inputs.split([int(s.sum()) for s in spans]), strict=True):
            state = state[:, : int(sizes[0])].contiguous()
            if sizes[0] == sizes[-1]:
                # A CUDA graph can hold this call, but not the packed one.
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
    @staticmethod
    def forward(
        ctx: Any, from_input: Tensor, first: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]
    ) -> Tensor:
        size = first.shape[1]
        from_state = bias.repeat(len(from_input), 1)
        gates, candidates = from_state[:, : 2 * size], from_input[:, 2 * size :].clone()
        gates += from_input[:, : 2 * size]
        states = torch.empty_like(candidates)
        resets, keeps, recalled = from_state.split(size, dim=1)
        columns = (from_state, gates, resets, keeps, recalled, candidates, states)
        transposed, state, previous = weight.T.contiguous(), first, []
        steps = zip(sizes, *(column.split(sizes) for column in columns), strict=True)
        for rows, total, gate, reset, keep, recall, candidate, out in steps:
            previous.append(state[:rows])
            total.addmm_(previous[-1], transposed)
            gate.sigmoid_()
            candidate.addcmul_(reset, recall).tanh_()
            state = torch.lerp(candidate, previous[-1], keep, out=out)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(from_state, candidates, torch.cat(previous), weight)
            ctx.sizes, ctx.rounds = sizes, is_rounding(first)
        return states

    @staticmethod
    def backward(ctx: Any, state_grad: Tensor) -> tuple[Tensor | None, ...]:
        from_state, candidates, previous, weight = ctx.saved_tensors
        sizes, size = ctx.sizes, previous.shape[1]
        resets, keeps, recalled = from_state.split(size, dim=1)
        # How each gate's input moves the new state; the loop multiplies in the state's gradient.
        updates = 1 - keeps
        via_candidate = torch.ops.aten.tanh_backward(updates, candidates)
        gate_grad = torch.empty_like(from_state)
        via_reset, via_keep, via_recall = gate_grad.split(size, dim=1)
        torch.mul(via_candidate, resets, out=via_recall)
        torch.mul(via_recall, recalled, out=via_reset).addcmul_(via_reset, resets, value=-1)
        torch.sub(previous, candidates, out=via_keep).mul_(keeps).mul_(updates)
        first_grad, state_grad = previous.new_zeros(sizes[0], size), state_grad.clone()
        grads = state_grad.split(sizes)
        columns = (grads, gate_grad.split(sizes), keeps.split(sizes), (first_grad, *grads[:-1]))
        for grad, gate, keep, before in reversed(list(zip(*columns, strict=True))):
            gate.view(-1, 3, size).mul_(grad[:, None])
            before[: len(grad)].addcmul_(grad, keep).addmm_(gate, weight)
        left, right = (operand(x, ctx.rounds) for x in (gate_grad, previous))
        weight_grad, bias_grad = (left.T @ right).to(weight), gate_grad.sum(0)
        torch.mul(via_candidate, state_grad, out=via_recall)
        return gate_grad, first_grad, weight_grad, bias_grad, None
