"""Gradient exchange between ranks. DDP's own would send the whole item table at every step."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from hgru_gym.models.hgru4rec_training import sparse_rows


def sum_dense(grads: Sequence[Tensor], scale: float = 1.0) -> None:
    """Replace each gradient by its sum over the ranks, in one message."""
    flat = torch.cat([grad.flatten() for grad in grads]).mul_(scale)
    dist.all_reduce(flat)
    for grad, total in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
        grad.copy_(total.view_as(grad))


def average_before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Average the gradients over the ranks. Use it as an optimiser's step pre-hook."""
    weights = optimizer.param_groups[0]["params"]
    if grads := [weight.grad for weight in weights if weight.grad is not None]:
        sum_dense(grads, 1 / dist.get_world_size())


def sum_gradients(network: torch.nn.Module) -> None:
    """Replace each gradient, dense or row-sparse, by its sum over the ranks."""
    grads = {weight: weight.grad for weight in network.parameters() if weight.grad is not None}
    sum_dense([grad for grad in grads.values() if not grad.is_sparse])
    for weight, grad in grads.items():
        if grad.is_sparse:
            weight.grad = sum_rows(grad)


def sum_rows(grad: Tensor) -> Tensor:
    """Return the sum of a row-sparse gradient over the ranks. Only its non-zero rows are sent."""
    rows, values = grad.indices()[0], grad.values()
    longest = torch.full((), len(rows), device=rows.device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    padding = int(longest) - len(rows)
    all_rows = _gather(torch.nn.functional.pad(rows, (0, padding), value=-1))
    all_values = _gather(torch.nn.functional.pad(values, (0, 0, 0, padding)))
    real = all_rows >= 0
    return sparse_rows(all_rows[real], all_values[real], grad.shape, distinct=False)


def _gather(values: Tensor) -> Tensor:
    parts = [torch.empty_like(values) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, values)
    return torch.cat(parts)
