"""Training any backbone, through its states alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.seeding import derive_seed, seeded_init
from hgru_gym.data.log import Log, offsets, ranges
from hgru_gym.errors import require
from hgru_gym.model.backbone import Backbone
from hgru_gym.model.frozen import Borrowed
from hgru_gym.model.trace import Trace, bare_log
from hgru_gym.model.training.base import Training
from hgru_gym.model.training.losses import sampled_loss
from hgru_gym.model.training.negatives import NegativeSampler, distinct_rows

_SETTLED_RATE = 0.25  # of the optimiser's own


class PieceTraining(Training):
    """Each epoch cuts every user's events into new pieces of at most `context`, and shuffles
    them. A step shows the backbone some pieces, each as a user with no other past."""

    ignores = (
        *("hidden_size", "hierarchical", "propagation", "tied_embeddings"),
        *("session_dropout", "user_dropout", "init_dropout", "embedding_dropout"),
        *("learning_rate", "layer_share", "weight_decay", "lanes", "piece_length"),
        "warm_start",  # it cost the example transformer 3% of its recall
    )

    def __init__(
        self, network: Backbone, log: Log, sessions: np.ndarray, seed: int, rank: int, ranks: int
    ) -> None:
        super().__init__(network, log, sessions, seed, rank, ranks)
        self._weights = [weight for weight in network.parameters() if weight.requires_grad]
        self._sampler = NegativeSampler(log.support(sessions), network.settings)
        self._items, self._n_items = log.items[log.events(sessions)], log.n_items
        bounds = offsets(log.session_lengths[sessions])
        self._opens = np.zeros(len(self._items) + 1, bool)
        self._opens[bounds] = True
        changes = np.flatnonzero(np.diff(log.session_users[sessions], prepend=-1, append=-1))
        self._users = bounds[changes]
        self.steps, self._epoch = -(-len(self._items) // (network.step_events * ranks)), -1

    def backward(self, epoch: int, step: int) -> Tensor:
        if epoch != self._epoch:
            self._cut(epoch)
        share, device = step * self.ranks + self.rank, self.network.output_bias.device
        pieces = slice(*self._shares[share : share + 2])
        loss, grads = self.network.output_bias.new_zeros(()), map(torch.zeros_like, self._weights)
        if pieces.start < pieces.stop:
            # The backbone's dropout draws from the global generators.
            with seeded_init(seed := derive_seed(self.seed, epoch, step, self.rank), device):
                loss = self._loss(self._starts[pieces], self._sizes[pieces], seed)
            require(
                loss.requires_grad,
                "The backbone has nothing to train: give it parameters, or bring its `weights`.",
            )
            with torch.autocast(device.type, enabled=False):
                mean = loss / self.network.step_events
                grads = torch.autograd.grad(mean, self._weights, materialize_grads=True)  # type: ignore[assignment]
        for weight, grad in zip(self._weights, grads, strict=True):
            # A copy, as autograd may give two weights one tensor, or a view.
            weight.grad = grad.to_dense().clone(memory_format=torch.contiguous_format)
        return loss.detach()

    def settle(
        self, optimizer: Any, known: int, passes: float, backward: Callable[[int], object]
    ) -> None:
        for group in optimizer.param_groups:
            group["lr"] *= _SETTLED_RATE

    def _cut(self, epoch: int) -> None:
        rng, context = np.random.default_rng([self.seed, epoch]), self.network.context
        lengths = np.diff(self._users)
        shifts = rng.integers(context, size=len(lengths)) * (lengths > context)
        counts = -(-(lengths + shifts) // context)
        places = ranges(np.zeros_like(counts), counts) * context - np.repeat(shifts, counts)
        starts = np.repeat(self._users[:-1], counts) + places.clip(min=0)
        order = rng.permutation(len(starts))
        self._starts, self._sizes = starts[order], np.diff(starts, append=len(self._items))[order]
        even = np.linspace(0, len(self._items), self.steps * self.ranks + 1)
        self._shares, self._epoch = np.searchsorted(offsets(self._sizes), even), epoch

    def _loss(self, starts: np.ndarray, sizes: np.ndarray, seed: int) -> Tensor:
        network, model, events = self.network, Borrowed(self.network), ranges(starts, sizes)
        opens = np.append(self._opens[events], True)
        opens[offsets(sizes)] = True
        bounds = np.flatnonzero(opens)
        users = np.searchsorted(bounds, offsets(sizes))
        log = bare_log(self._items[events], bounds, users, self._n_items)
        states = Trace(model, log).states(np.arange(len(bounds) - 1))
        scored = np.flatnonzero(~self._opens[events + 1])
        targets = self._items[events[scored] + 1]
        negatives, *drawn = self._sampler.draw(targets, np.random.default_rng(seed))
        rows, places = map(model.tensor, distinct_rows(negatives, targets))
        outputs = torch.cat(
            [network.output_embeddings.index_select(0, rows), network.output_bias[rows, None]], 1
        )
        states = states.index_select(0, model.tensor(scored))
        return sampled_loss(network.settings, states, outputs, places, *map(model.tensor, drawn))
