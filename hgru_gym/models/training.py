"""What the training loop needs from a way of training, and the way that suits any backbone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import full_precision
from hgru_gym._support.seeding import derive_seed, seeded_init
from hgru_gym.data.log import Histories, Log, offsets, ranges
from hgru_gym.errors import require
from hgru_gym.models.backbone import Backbone
from hgru_gym.models.frozen import Borrowed
from hgru_gym.models.losses import NegativeSampler, distinct_rows, sampled_loss
from hgru_gym.models.trace import Trace

_WARM_START_RATE = 0.25  # as a share of the optimiser's own learning rate


@dataclass(eq=False)
class Training:
    """The training steps of one process. The loop sums the gradients of all `world_size`."""

    network: Backbone
    log: Log
    sessions: np.ndarray
    seed: int
    rank: int
    world_size: int
    steps: int = field(init=False)  # in an epoch; the same in every process

    ignored_settings: ClassVar[tuple[str, ...]] = ()  # the fields that it does not read
    uses_global_rng = True  # it uses torch's global generator, so no other thread may train

    def __post_init__(self) -> None:
        """Plan the batches, and set `steps`."""

    def start(self, graphs: bool, saved: Mapping[str, Any] | None) -> None:
        """Prepare to train, once the network is on its device. `saved` is an earlier `state()`."""

    def state(self) -> dict[str, Any]:
        """Return what is needed to resume exactly, besides the weights and the optimiser."""
        return {}

    def backward(self, epoch: int, step: int) -> Tensor:
        """Set the gradient of every trainable weight, and return the step's summed loss."""
        raise NotImplementedError

    def update(self, optimizer: Any) -> None:
        """Apply the gradients, and clear them."""
        optimizer.step()
        self.network.zero_grad()

    def prepare_warm_start(
        self,
        optimizer: Any,
        n_known: int,
        all_sessions: np.ndarray,
        epochs: float,
        backward: Callable[[int], object],
    ) -> None:
        """Slow a new optimiser down, for a warm start from trained weights.

        Args:
            optimizer: The optimiser, before its first step.
            n_known: How many of the first items are trained already.
            all_sessions: The sessions that the model stands for. An update trains on few of them.
            epochs: Move as slowly as after this many passes over `all_sessions`.
            backward: Sets the gradients of a step, summed over all processes.
        """
        for group in optimizer.param_groups:
            group["lr"] *= _WARM_START_RATE


class PieceTraining(Training):
    """Trains any backbone through its states alone.

    Each epoch cuts every user's events into new pieces of at most `context`, and shuffles them.
    A step shows the backbone some pieces, each as a user with no other past.
    """

    ignored_settings = (
        "hidden_size",
        "hierarchical",
        "propagation",
        "tied_embeddings",
        "session_dropout",
        "user_dropout",
        "init_dropout",
        "embedding_dropout",
        "learning_rate",
        "layer_share",
        "weight_decay",
        "lanes",
        "piece_length",
        "warm_start",  # it cost the example transformer 3% of its recall
    )

    def __post_init__(self) -> None:
        network = self.network
        log = self.log
        sessions = self.sessions
        self._weights = [weight for weight in network.parameters() if weight.requires_grad]
        self._sampler = NegativeSampler(log.support(sessions), network.settings)
        self._items = log.items[log.events(sessions)]
        session_offsets = offsets(log.session_lengths[sessions])
        self._opens = np.zeros(len(self._items) + 1, bool)
        self._opens[session_offsets] = True
        user_changes = np.diff(log.session_users[sessions], prepend=-1, append=-1) != 0
        self._user_offsets = session_offsets[user_changes]
        self._epoch = -1
        self.steps = -(-len(self._items) // (network.step_events * self.world_size))

    def backward(self, epoch: int, step: int) -> Tensor:
        if epoch != self._epoch:
            self._cut_pieces(epoch)
        pieces = self._batches[step * self.world_size + self.rank]
        loss = self.network.output_bias.new_zeros(())
        grads: Any = map(torch.zeros_like, self._weights)
        if len(pieces):
            seed = derive_seed(self.seed, epoch, step, self.rank)
            with seeded_init(seed, loss.device):  # a backbone's dropout uses the global generators
                loss = self._loss(self._starts[pieces], self._sizes[pieces], seed)
            require(
                loss.requires_grad,
                "The backbone has nothing to train: give it parameters, or bring its `weights`.",
            )
            with full_precision():
                mean = loss / self.network.step_events
                grads = torch.autograd.grad(mean, self._weights, materialize_grads=True)
        for weight, grad in zip(self._weights, grads, strict=True):
            # autograd may give two weights one tensor, or a view, so each gets a copy.
            weight.grad = grad.to_dense().clone(memory_format=torch.contiguous_format)
        return loss.detach()

    def _cut_pieces(self, epoch: int) -> None:
        """Cut the users at random offsets, and deal the pieces into batches of equal size."""
        rng = np.random.default_rng([self.seed, epoch])
        context = self.network.context
        lengths = np.diff(self._user_offsets)
        shifts = rng.integers(context, size=len(lengths)) * (lengths > context)
        counts = -(-(lengths + shifts) // context)
        within_user = ranges(np.zeros_like(counts), counts) * context - shifts.repeat(counts)
        self._starts = self._user_offsets[:-1].repeat(counts) + within_user.clip(min=0)
        self._sizes = np.diff(self._starts, append=len(self._items))
        order = rng.permutation(len(self._starts))
        even_cuts = np.linspace(0, len(self._items), self.steps * self.world_size + 1)[1:-1]
        self._batches = np.split(order, offsets(self._sizes[order]).searchsorted(even_cuts))
        self._epoch = epoch

    def _loss(self, starts: np.ndarray, sizes: np.ndarray, seed: int) -> Tensor:
        network = self.network
        model = Borrowed(network)
        events = ranges(starts, sizes)
        opens = np.append(self._opens[events], True)
        opens[offsets(sizes)] = True
        session_offsets = np.flatnonzero(opens)
        user_offsets = session_offsets.searchsorted(offsets(sizes))
        log = Histories(self._items[events], session_offsets, user_offsets, self.log.n_items)
        states = Trace(model, log).states(np.arange(user_offsets[-1]))

        scored = np.flatnonzero(~self._opens[events + 1])
        targets = self._items[events[scored] + 1]
        negatives, *counts = self._sampler.draw(targets, np.random.default_rng(seed))
        rows, target_rows = map(model.tensor, distinct_rows(negatives, targets))
        outputs = [network.output_embeddings.index_select(0, rows), network.output_bias[rows]]
        return sampled_loss(
            network.settings,
            states.index_select(0, model.tensor(scored)),
            torch.column_stack(outputs),
            target_rows,
            *map(model.tensor, counts),
        )
