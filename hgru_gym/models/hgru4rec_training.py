"""HGRU4REC's training step: truncated backpropagation along lanes, and row-sparse Adagrad."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import full_precision, one_thread
from hgru_gym._support.graphs import graphed
from hgru_gym._support.seeding import derive_seed
from hgru_gym.models.hgru4rec import HGRU4REC
from hgru_gym.models.hgru4rec_batches import Batch, UserParallelBatches
from hgru_gym.models.losses import sampled_loss
from hgru_gym.models.ops import has_bfloat16
from hgru_gym.models.training import Training

_MIN_BFLOAT16_SIZE = 1 << 15  # a step's events times the hidden size; below it, casts cost more
# On the same scale, smaller steps run on one thread. Waking a second one for each of their many
# small operations made the default step 1.4 to 1.8 times slower.
_MIN_THREADED_SIZE = 1 << 18
_WARM_START_STEPS = 100  # a warm start estimates Adagrad's sums from this many steps


def forward_lanes(
    model: HGRU4REC, rows: Tensor, batch: Batch, lanes: Tensor, generator: torch.Generator
) -> Tensor:
    """Return the states [targets, H] to score, and advance `lanes` in place.

    `rows` are the batch's rows of the item table, and `lanes` [lanes, 2, H] holds each lane's
    session state and user state. A session's end reaches the user GRU in the step that opens the
    next session, so that the next session's loss trains it.
    """
    settings = model.settings

    def dropout(values: Tensor, rate: float) -> Tensor:
        if not rate:
            return values
        return values * _kept(values, rate, generator).mul_(1 / (1 - rate))

    state, user = (lanes[batch.lanes] * batch.same_user[:, None]).unbind(1)
    with full_precision():  # these products are too small to repay a cast
        user = torch.where(batch.new_session, model.end_session(state, user), user)
        noisy_user = dropout(user, settings.user_dropout)
        first = dropout(model.start_session(noisy_user), settings.init_dropout)
    states = model.run_packed(
        dropout(model.embed(batch.inputs, rows), settings.embedding_dropout),
        batch.batch_sizes,
        batch.slots,
        torch.where(batch.new_session, first, state),
        noisy_user,
    )
    lanes[batch.lanes] = torch.stack([states.detach()[batch.lasts], user.detach()], dim=1).to(lanes)
    return dropout(states.index_select(0, batch.scored), settings.session_dropout)


def _kept(values: Tensor, rate: float, generator: torch.Generator) -> Tensor:
    """Return a dropout mask. The CPU's generator is slow, so each draw serves four values."""
    if not values.is_cpu:
        return values.new_empty(values.shape).uniform_(generator=generator).ge_(rate)
    words = values.new_empty(values.numel() // 4 + 1, dtype=torch.int64)
    draws = words.random_(-(2**63), None, generator=generator).view(torch.uint16)
    return draws[: values.numel()].view(values.shape).float().ge_(rate * 2**16)


class GradientStep:
    """Sets the gradients of one batch, sparse for the item table, and returns its summed loss.

    With `graphs`, padded batches replay a CUDA graph, which saves launching each small kernel.
    """

    def __init__(
        self, model: HGRU4REC, lanes: Tensor, generator: torch.Generator, graphs: bool = False
    ) -> None:
        self._model = model.train()  # cuDNN's GRU has no backward pass in eval mode
        self._lanes = lanes
        self._generator = generator
        self._weights: list = list(model.parameters())
        self._items, *self._layers = self._weights
        self._graphed_gradients = graphed(self._gradients, generator, graphs)
        self._graphed_adagrad = graphed(self._adagrad, generator, graphs)
        self._padded_step: tuple | None = None

    def __call__(self, batch: Batch | None) -> Tensor:
        """Take the gradients of `batch`. With none, they are zero, and touch no item."""
        self._padded_step = None
        if batch is None:
            row_grad = self._items.detach()[:0]
            layer_grads = [torch.zeros_like(weight) for weight in self._layers]
            self._set_gradients(row_grad[:, 0].long(), row_grad, layer_grads)
            return row_grad.sum()
        if batch.target_mask is None:
            loss, row_grad, *layer_grads = self._gradients(batch)
        else:
            loss, row_grad, *layer_grads = self._graphed_gradients(batch)
            n_rows = batch.rows.new_full((), batch.n_rows)
            self._padded_step = (batch.rows, row_grad, layer_grads, n_rows)
        self._set_gradients(batch.rows[: batch.n_rows], row_grad[: batch.n_rows], layer_grads)
        return loss

    def update(self, optimizer: Any) -> None:
        """Apply the gradients and clear them, with the rates and sums of an Adagrad `optimizer`.

        torch's own sparse step refuses weight decay, has no fixed shapes, and is slow.
        """
        self._optimizer = optimizer
        if self._padded_step is None:
            sparse, *layer_grads = (weight.grad for weight in self._weights)
            self._adagrad(sparse.indices()[0], sparse.values(), layer_grads)
        else:
            self._graphed_adagrad(*self._padded_step)
        for weight in self._weights:
            weight.grad = None
        optimizer.step()  # with no gradients left, this only counts the step

    def _gradients(self, batch: Batch) -> tuple[Tensor, ...]:
        model = self._model
        rows = self._items.detach().index_select(0, batch.rows).requires_grad_()
        loss = sampled_loss(
            model.settings,
            forward_lanes(model, rows, batch, self._lanes, self._generator),
            rows if model.settings.tied_embeddings else rows[:, : model.hidden_size + 1],
            batch.targets,
            batch.negative_counts,
            batch.negative_expected,
            batch.target_mask,
        )
        with full_precision():
            return loss.detach(), *torch.autograd.grad(loss, [rows, *self._layers])

    def _set_gradients(self, rows: Tensor, row_grad: Tensor, layer_grads: list[Tensor]) -> None:
        self._items.grad = sparse_rows(rows, row_grad, self._items.shape, distinct=True)
        for weight, grad in zip(self._layers, layer_grads, strict=True):
            weight.grad = grad

    @torch.no_grad()
    def _adagrad(
        self, rows: Tensor, row_grad: Tensor, layer_grads: list, n_rows: Tensor | None = None
    ) -> None:
        """Step the layers and the item table's `rows`, of which any after `n_rows` are padding."""
        item_sums, *layer_sums = (self._optimizer.state[weight]["sum"] for weight in self._weights)
        if n_rows is not None:  # the padding repeats the last row's update
            real = torch.arange(len(rows), device=rows.device).minimum(n_rows - 1)
            rows = rows[real]
            row_grad = row_grad[real]
        touched = self._items.index_select(0, rows)
        row_sums = item_sums.index_select(0, rows)
        self._step_group(0, [touched], [row_grad], [row_sums])
        self._step_group(-1, self._layers, layer_grads, layer_sums)
        self._items.index_copy_(0, rows, touched)
        item_sums.index_copy_(0, rows, row_sums)

    def _step_group(self, group: int, weights: list, grads: list, sums: list) -> None:
        rate = self._optimizer.param_groups[group]["lr"]
        decay = self._model.settings.weight_decay
        if self._items.is_cpu:
            grads = [grad.contiguous() for grad in grads]
            steps = [self._items.new_ones(())] * len(weights)
            options: Any = {"lr": rate, "lr_decay": 0, "weight_decay": decay, "eps": 0}
            return torch._fused_adagrad_(weights, grads, sums, steps, maximize=False, **options)
        for weight, grad, total in zip(weights, grads, sums, strict=True):
            grad = grad.add(weight, alpha=decay)
            weight.addcdiv_(grad, total.addcmul_(grad, grad).sqrt(), value=-rate)


class LaneTraining(Training):
    """Trains HGRU4REC on user-parallel lanes, which keep their states from step to step."""

    network: HGRU4REC
    uses_global_rng = False

    def __post_init__(self) -> None:
        self._batches = UserParallelBatches(
            self.log, self.sessions, self.network.settings, self.seed, self.rank, self.world_size
        )
        self.steps = self._batches.steps

    def start(self, graphs: bool, saved: Mapping[str, Any] | None) -> None:
        network = self.network
        self._lanes = network.items.new_zeros(self._batches.lanes, 2, network.hidden_size)
        self._generator = torch.Generator(self._lanes.device)
        self._generator.manual_seed(derive_seed(self.seed, self.rank))
        if saved:
            self._lanes.copy_(saved["lanes"])
            self._generator.set_state(saved["generator"].cpu())
        step_events = self.log.session_lengths[self.sessions].sum() / (self.steps * self.world_size)
        size, is_cpu = step_events * network.hidden_size, self._lanes.is_cpu
        self._bfloat16 = (
            network.settings.bfloat16 and size >= _MIN_BFLOAT16_SIZE and is_cpu and has_bfloat16()
        )
        self._threads = one_thread if is_cpu and size < _MIN_THREADED_SIZE else nullcontext
        self._graphs = graphs
        self._backward = GradientStep(network, self._lanes, self._generator, graphs)

    def state(self) -> dict[str, Any]:
        return {"lanes": self._lanes, "generator": self._generator.get_state()}

    def backward(self, epoch: int, step: int) -> Tensor:
        with self._threads(), torch.autocast("cpu") if self._bfloat16 else nullcontext():
            return self._backward(self._batches.get(epoch, step, self._lanes.device, self._graphs))

    def update(self, optimizer: Any) -> None:
        with self._threads():
            self._backward.update(optimizer)

    def prepare_warm_start(
        self,
        optimizer: Any,
        n_known: int,
        all_sessions: np.ndarray,
        epochs: float,
        backward: Callable[[int], object],
    ) -> None:
        """Estimate Adagrad's sums from the start of a pass. New items keep the full rate.

        A run stores no sums. From zero, every weight would take a full step, however little is new.
        """
        items = self.network.items
        item_sums = optimizer.state[items]["sum"]
        new_item_sums = item_sums[n_known:].clone()
        steps = min(self.steps, _WARM_START_STEPS)
        targets, all_targets = (len(self.log.targets(x)) for x in (self.sessions, all_sessions))
        to_whole_pass = self.steps / steps * (all_targets / targets)
        for step in range(steps):
            backward(step)
            for weight in self.network.parameters():
                assert weight.grad is not None
                scale = epochs if weight is items else epochs * to_whole_pass
                optimizer.state[weight]["sum"].add_(weight.grad.square(), alpha=scale)
        # Those steps miss most rare items, so the rest of the pass is shared out by support in all
        # the sessions. An item with no sum would take full steps, and weight decay would erase it.
        support = self.log.support(all_sessions)
        shares = torch.from_numpy(support / support.sum()).to(item_sums)
        item_sums.addr_(shares, item_sums.sum(0), alpha=to_whole_pass - 1)
        item_sums[n_known:] = new_item_sums
        self.network.zero_grad()


def sparse_rows(rows: Tensor, values: Tensor, shape: torch.Size, distinct: bool) -> Tensor:
    """Return a sparse tensor with `values` in `rows`. Repeated rows add up, unless `distinct`."""
    with torch.sparse.check_sparse_tensor_invariants(False):
        return torch.sparse_coo_tensor(
            rows[None], values, shape, is_coalesced=distinct, device=rows.device
        ).coalesce()
