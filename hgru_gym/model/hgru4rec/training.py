"""How HGRU4REC trains."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.graphs import graphed
from hgru_gym._support.seeding import derive_seed
from hgru_gym.data.log import Log
from hgru_gym.model.hgru4rec.batches import Batch, Batches
from hgru_gym.model.hgru4rec.network import HGRU4REC
from hgru_gym.model.training.base import Training
from hgru_gym.model.training.losses import sampled_loss
from hgru_gym.model.training.products import has_bfloat16

_BFLOAT16_FROM = 1 << 15  # a step's targets times the hidden size; below it, casts cost more
_SETTLING_STEPS = 100


def forward_lanes(
    model: HGRU4REC, rows: Tensor, batch: Batch, lanes: Tensor, generator: torch.Generator
) -> Tensor:
    """The states [targets, H] to score. Moves `lanes` [lanes, 2, H], session and user states, on.

    A session's end reaches the user GRU in the step that opens the next session, so that the
    next session's loss trains it.
    """
    settings = model.settings

    def dropout(values: Tensor, rate: float) -> Tensor:
        if not rate:
            return values
        draws = torch.rand(
            values.shape, generator=generator, dtype=torch.float32, device=values.device
        )
        return values * draws.ge_(rate).div_(1 - rate)

    state, user = (lanes[batch.lanes] * batch.resumes[:, None]).unbind(1)
    user = torch.where(batch.opens, model.end_session(state, user), user)
    noisy_user = dropout(user, settings.user_dropout)
    first = dropout(model.start_session(noisy_user), settings.init_dropout)
    embedded = model.input_embeddings(rows.index_select(0, batch.inputs))
    states = model.run(
        dropout(embedded, settings.embedding_dropout),
        batch.batch_sizes,
        batch.slots,
        torch.where(batch.opens, first, state),
        noisy_user,
    )
    lanes[batch.lanes] = torch.stack([states.detach()[batch.lasts], user.detach()], dim=1).to(lanes)
    return dropout(states.index_select(0, batch.scored), settings.session_dropout)


class Backward:
    """Sets the gradients of one step, sparse for the items, and returns its summed loss.

    With `graphs`, padded batches replay a CUDA graph, which saves launching each small kernel.
    """

    def __init__(
        self, model: HGRU4REC, lanes: Tensor, generator: torch.Generator, graphs: bool = False
    ) -> None:
        self._model, self._lanes, self._generator = model, lanes, generator
        model.train()  # cuDNN's GRU has no backward pass in eval mode
        self._dense = [weight for weight in model.parameters() if weight is not model.items]
        self._padded = graphed(self._gradients, generator, graphs)
        self._padded_step = graphed(self._adagrad, generator, graphs)
        self._pending: tuple | None = None

    def __call__(self, batch: Batch) -> Tensor:
        gradients = self._gradients if batch.real_targets is None else self._padded
        loss, row_grad, *grads = gradients(batch)
        self._set(batch.rows[: batch.real_rows], row_grad[: batch.real_rows], grads)
        self._pending = None if batch.real_targets is None else (batch, row_grad, grads)
        return loss

    def step_in_graph(self, state: Mapping[Tensor, Any]) -> bool:
        """After a padded batch, do what `decay_and_step` does, to Adagrad's `state`. That call
        has no fixed shapes, and on an H100 it takes half of a step."""
        if self._pending is None:
            return False
        batch, row_grad, grads = self._pending
        self._sums = [state[weight]["sum"] for weight in (self._model.items, *self._dense)]
        self._padded_step(batch.rows, batch.rows.new_full((), batch.real_rows), row_grad, grads)
        self._model.zero_grad()
        return True

    @torch.no_grad()
    def _adagrad(self, rows: Tensor, count: Tensor, row_grad: Tensor, grads: list[Tensor]) -> None:
        settings, items, (row_sums, *all_sums) = self._model.settings, self._model.items, self._sums
        real = torch.arange(len(rows), device=rows.device)[:, None] < count
        grad = row_grad.add(items[rows], alpha=settings.weight_decay) * real
        row_sums.index_add_(0, rows, grad.square())
        items.index_add_(0, rows, grad / row_sums[rows].sqrt(), alpha=-settings.learning_rate)
        rate = settings.learning_rate * settings.layer_share
        for weight, grad, sums in zip(self._dense, grads, all_sums, strict=True):
            grad = grad.add(weight, alpha=settings.weight_decay)
            weight.addcdiv_(grad, sums.addcmul_(grad, grad).sqrt(), value=-rate)

    def zero(self) -> None:
        """Set the gradients of a step with no batch."""
        self._pending = None
        nothing = self._model.items.detach()[:0]
        self._set(nothing[:, 0].long(), nothing, list(map(torch.zeros_like, self._dense)))

    def _set(self, rows: Tensor, row_grad: Tensor, grads: list[Tensor]) -> None:
        items = self._model.items
        items.grad = sparse_rows(rows, row_grad, items.shape, distinct=True)
        for weight, grad in zip(self._dense, grads, strict=True):
            weight.grad = grad

    def _gradients(self, batch: Batch) -> tuple[Tensor, ...]:
        model = self._model
        rows = model.items.detach().index_select(0, batch.rows).requires_grad_()
        states = forward_lanes(model, rows, batch, self._lanes, self._generator)
        loss = sampled_loss(
            model.settings,
            states,
            rows if model.settings.tied_embeddings else rows[:, : model.hidden_size + 1],
            batch.targets,
            batch.negative_counts,
            batch.negative_expected,
            batch.real_targets,
        )
        with torch.autocast(loss.device.type, enabled=False):
            return loss.detach(), *torch.autograd.grad(loss, [rows, *self._dense])


class LaneTraining(Training):
    """User-parallel lanes that hand their states from step to step, and row-sparse updates."""

    network: HGRU4REC
    draws_globally = False

    def __init__(
        self, network: HGRU4REC, log: Log, sessions: np.ndarray, seed: int, rank: int, ranks: int
    ) -> None:
        super().__init__(network, log, sessions, seed, rank, ranks)
        self.batches = Batches(log, sessions, network.settings, seed, rank, ranks)
        self.steps, self._support = self.batches.steps, log.support(sessions)

    def start(self, graphs: bool, saved: Mapping[str, Any] | None) -> None:
        items = self.network.items
        self._lanes = items.new_zeros(self.batches.lanes, 2, self.network.hidden_size)
        self._generator = torch.Generator(items.device)
        self._generator.manual_seed(derive_seed(self.seed, self.rank))
        if saved:
            self._lanes.copy_(saved["lanes"])
            self._generator.set_state(saved["generator"].cpu())
        size = self._support.sum() / (self.steps * self.ranks) * self.network.hidden_size
        wanted = self.network.settings.bfloat16 and size >= _BFLOAT16_FROM
        self._graphs, self._rounds = graphs, wanted and items.is_cpu and has_bfloat16()
        self._backward = Backward(self.network, self._lanes, self._generator, graphs)

    def state(self) -> dict[str, Any]:
        return {"lanes": self._lanes, "generator": self._generator.get_state()}

    def backward(self, epoch: int, step: int) -> Tensor:
        if batch := self.batches.get(epoch, step, self._lanes.device, self._graphs):
            with torch.autocast("cpu") if self._rounds else nullcontext():
                return self._backward(batch)
        self._backward.zero()
        return self._lanes.new_zeros(())

    def update(self, optimizer: Any) -> None:
        if not self._backward.step_in_graph(optimizer.state):
            return decay_and_step(self.network, optimizer.step)
        optimizer.step()  # with no gradients left, it only counts the step

    def settle(
        self, optimizer: Any, known: int, passes: float, backward: Callable[[int], object]
    ) -> None:
        """A run stores no Adagrad sums, and from zero every weight would take a full step,
        however little is new. So estimate them from the start of a pass. New items keep the full
        rate."""
        items, *layers = self.network.parameters()
        sums, steps = optimizer.state[items]["sum"], min(self.steps, _SETTLING_STEPS)
        fresh, whole = sums[known:].clone(), self.steps / steps
        for step in range(steps):
            backward(step)
            for weight in (items, *layers):
                assert weight.grad is not None
                scale = passes if weight is items else passes * whole
                optimizer.state[weight]["sum"].add_(weight.grad.square(), alpha=scale)
        # Those steps miss most rare items, so the rest of the pass is shared out by support.
        shares = torch.from_numpy(self._support / self._support.sum()).to(sums)
        sums.addr_(shares, sums.sum(0), alpha=whole - 1)
        sums[known:] = fresh
        self.network.zero_grad()


@torch.no_grad()
def decay_and_step(model: HGRU4REC, step: Callable[[], object]) -> None:
    """Adagrad takes no weight decay with a sparse gradient, so add it to the touched rows here."""
    for weight in model.parameters():
        assert weight.grad is not None
        grad, touched = weight.grad, weight.data
        if grad.is_sparse:
            grad, touched = grad.values(), weight.index_select(0, grad.indices()[0])
        grad.add_(touched, alpha=model.settings.weight_decay)
    # Adagrad builds its sparse tensors on the default device.
    with torch.sparse.check_sparse_tensor_invariants(False), model.items.device:
        step()


def sparse_rows(rows: Tensor, values: Tensor, shape: torch.Size, distinct: bool) -> Tensor:
    with torch.sparse.check_sparse_tensor_invariants(False):
        made = torch.sparse_coo_tensor(
            rows[None], values, shape, is_coalesced=distinct, device=rows.device
        )
        return made.coalesce()
