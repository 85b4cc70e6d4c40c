"""HGRU4REC (Quadrana et al., 2017): a session GRU under a user GRU."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from hgru_gym._support.seeding import seeded_init
from hgru_gym.data.log import offsets
from hgru_gym.errors import require
from hgru_gym.model.backbone import Recurrent
from hgru_gym.model.hgru4rec.packed_gru import run_gru
from hgru_gym.model.hgru4rec.packing import Packing
from hgru_gym.model.settings import ModelSettings
from hgru_gym.model.training.base import Training

Rows = TypeVar("Rows", Tensor, np.ndarray)


class HGRU4REC(Recurrent):
    """With session state s, user state u and item x:

        each event:      s <- GRU_s(embed(x), s)        score_j = s . out_j + b_j
        session ends:    u <- GRU_u(s, u)
        session starts:  s <- tanh(W u + b)             (zero for a user's first session)

    Dropout belongs to the training step, so no train or eval mode changes what this computes.
    """

    state_bound, capturable = 1.0, True

    def __init__(self, n_items: int, settings: ModelSettings, seed: int = 0) -> None:
        super().__init__()
        self.settings = settings
        self.hidden_size = size = settings.hidden_size
        self.feeds_user = settings.hierarchical and settings.propagation == "all"
        with seeded_init(seed):
            # A row is an item's output embedding, its bias and, unless tied, its input embedding.
            width = size + 1 if settings.tied_embeddings else 2 * size + 1
            self.items = nn.Parameter(torch.randn(n_items, width, dtype=torch.float32) * 0.1)
            self.items.data[:, size] = 0
            self.session_gru = nn.GRU(
                2 * size if self.feeds_user else size, size, dtype=torch.float32
            )
            if settings.hierarchical:
                self.user_gru = nn.GRUCell(size, size, dtype=torch.float32)
                self.session_init = nn.Linear(size, size, dtype=torch.float32)

    @classmethod
    def build(cls, n_items: int, settings: ModelSettings, seed: int) -> Self:
        require(
            not settings.init_args,
            "HGRU4REC takes no init_args: give its shape as the model's own settings.",
        )
        return cls(n_items, settings, seed)

    @classmethod
    def restore(cls, n_items: int, settings: ModelSettings, weights: Mapping[str, Tensor]) -> Self:
        # Drawing a large table only to replace it would take longer than reading the run.
        table = weights.get("items", torch.empty(0))
        network = super().restore(0, settings, {**weights, "items": table[:0]})
        network.items.data = table.float()
        return network

    @classmethod
    def training_scheme(cls) -> type[Training]:
        from hgru_gym.model.hgru4rec.training import LaneTraining  # which runs this class

        return LaneTraining

    def make_optimizer(self) -> torch.optim.Optimizer:
        rate, share = self.settings.learning_rate, self.settings.layer_share
        items, *layers = self.parameters()
        groups: Any = [{"params": [items]}, {"params": layers, "lr": rate * share}]
        # With one rate there is one group, as checkpoints have it from before there were two.
        groups = [items, *layers] if share == 1 else groups
        return torch.optim.Adagrad(groups, rate, initial_accumulator_value=1e-10, eps=0)

    @property
    def output_embeddings(self) -> Tensor:  # type: ignore[override]
        return self.items[:, : self.hidden_size]

    @property
    def output_bias(self) -> Tensor:  # type: ignore[override]
        return self.items[:, self.hidden_size]

    def input_embeddings(self, rows: Rows) -> Rows:
        """The input part of some `rows` of `items`."""
        size = self.hidden_size
        return rows[:, :size] if self.settings.tied_embeddings else rows[:, size + 1 :]

    def embed(self, items: Tensor) -> Tensor:
        return self.input_embeddings(self.items.index_select(0, items))

    def end_session(self, state: Tensor, user: Tensor) -> Tensor:
        return self.user_gru(state, user) if self.settings.hierarchical else user

    def start_session(self, user: Tensor) -> Tensor:
        if self.settings.hierarchical:
            return torch.tanh(self.session_init(user))
        return torch.zeros_like(user)

    def run(
        self, embedded: Tensor, batch_sizes: Tensor, slots: Tensor, state: Tensor, user: Tensor
    ) -> Tensor:
        """Run packed sessions: the state [events, H] after each event."""
        if self.feeds_user:
            embedded = torch.cat([embedded, user.index_select(0, slots)], dim=1)
        return run_gru(self.session_gru, embedded, batch_sizes, state)

    def run_sessions(
        self, items: np.ndarray, lengths: np.ndarray, first: Tensor, user: Tensor
    ) -> Tensor:
        if len(lengths) == 1 and first.is_cpu and not self.items.requires_grad:
            return self._run_lone(items, first, user)
        packing, tensor = Packing.of(lengths), partial(torch.as_tensor, device=first.device)
        places, order = packing.positions(offsets(lengths)), tensor(packing.order)
        embedded, sizes = self.embed(tensor(items[places])), torch.from_numpy(packing.batch_sizes)
        packed = self.run(embedded, sizes, tensor(packing.slots), first[order], user[order])
        return torch.empty_like(packed).index_copy_(0, tensor(places), packed)

    def _run_lone(self, items: np.ndarray, first: Tensor, user: Tensor) -> Tensor:
        from hgru_gym.model.hgru4rec.lone_gru import run_lone  # numba is slow to import

        inputs = self.input_embeddings(self.items.numpy()[items])
        if self.feeds_user:
            inputs = np.hstack([inputs, user.numpy().repeat(len(items), 0)])
        return run_lone(self.session_gru, inputs, first.to(self.items.dtype))

    def step(self, items: Tensor, state: Tensor, user: Tensor) -> Tensor:
        embedded = self.embed(items)
        if self.feeds_user:
            embedded = torch.cat([embedded, user], dim=1)
        return torch.gru_cell(embedded, state, *self.session_gru.parameters())
