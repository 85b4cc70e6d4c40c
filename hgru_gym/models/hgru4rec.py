"""HGRU4REC (Quadrana et al., 2017): a session GRU under a user GRU."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from hgru_gym._support.seeding import seeded_init
from hgru_gym.data.log import offsets
from hgru_gym.errors import require
from hgru_gym.models.backbone import Recurrent
from hgru_gym.models.ops import Packing, run_gru, run_on_cpu
from hgru_gym.models.settings import ModelSettings


class HGRU4REC(Recurrent):
    """The hierarchical GRU for session-aware recommendation.

    With session state s, user state u and item x:

        each event:      s <- GRU_s(embed(x), s)        score_j = s . out_j + b_j
        session ends:    u <- GRU_u(s, u)
        session starts:  s <- tanh(W u + b)             (zero for a user's first session)

    Dropout belongs to the training step, so train and eval mode compute the same.

    Examples:
        ```python
        import torch
        from hgru_gym import HGRU4REC
        from hgru_gym.models.settings import ModelSettings

        model = HGRU4REC(n_items=100, settings=ModelSettings(hidden_size=16))
        state = user = torch.zeros(1, 16)  # a user's first session
        for item in torch.tensor([[3], [7]]):
            state = model.step(item, state, user)
        scores = state @ model.output_embeddings.T + model.output_bias
        next_state = model.start_session(model.end_session(state, user))
        ```
    """

    state_bound = 1.0
    capturable = True

    def __init__(self, n_items: int, settings: ModelSettings, seed: int = 0) -> None:
        super().__init__()
        size = settings.hidden_size
        self.settings = settings
        self.hidden_size = size
        self.feeds_user = settings.hierarchical and settings.propagation == "all"
        dtype = torch.float32  # whatever default the host program has set
        with seeded_init(seed):
            # A row is an item's output embedding, its bias and, unless tied, its input embedding.
            width = size + 1 if settings.tied_embeddings else 2 * size + 1
            self.items = nn.Parameter(torch.randn(n_items, width, dtype=dtype) * 0.1)
            self.items.data[:, size] = 0
            self.session_gru = nn.GRU(2 * size if self.feeds_user else size, size, dtype=dtype)
            if settings.hierarchical:
                self.user_gru = nn.GRUCell(size, size, dtype=dtype)
                self.session_init = nn.Linear(size, size, dtype=dtype)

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

    def item_tables(self) -> dict[str, int]:
        return {"items": 0}

    def make_optimizer(self) -> torch.optim.Optimizer:
        rate = self.settings.learning_rate
        share = self.settings.layer_share
        items, *layers = self.parameters()
        groups: Any = [{"params": [items]}, {"params": layers, "lr": rate * share}]
        if share == 1:  # stored checkpoints have one group when there is one rate
            groups = self.parameters()
        return torch.optim.Adagrad(groups, rate, initial_accumulator_value=1e-10, eps=0)

    @property
    def output_embeddings(self) -> Tensor:  # type: ignore[override]
        return self.items[:, : self.hidden_size]

    @property
    def output_bias(self) -> Tensor:  # type: ignore[override]
        return self.items[:, self.hidden_size]

    def embed(self, items: Tensor, table: Tensor) -> Tensor:
        """Return the input embeddings of `items`, from `self.items` or a `table` of its rows."""
        rows = table.index_select(0, items)
        size = self.hidden_size
        return rows[:, :size] if self.settings.tied_embeddings else rows[:, size + 1 :]

    def step(self, items: Tensor, state: Tensor, user: Tensor) -> Tensor:
        inputs = self.embed(items, self.items)
        if self.feeds_user:
            inputs = torch.cat([inputs, user], dim=1)
        if state.is_cpu:
            return run_on_cpu(self.session_gru, inputs, [len(state)], state)
        return torch.gru_cell(inputs, state, *self.session_gru.parameters())

    def end_session(self, state: Tensor, user: Tensor) -> Tensor:
        if not self.settings.hierarchical:
            return user
        if state.is_cpu:
            return run_on_cpu(self.user_gru, state, [len(state)], user)
        return self.user_gru(state, user)

    def start_session(self, user: Tensor) -> Tensor:
        if self.settings.hierarchical:
            return self.session_init(user).tanh()
        return torch.zeros_like(user)

    def run_packed(
        self, inputs: Tensor, batch_sizes: Tensor, slots: Tensor, first: Tensor, user: Tensor
    ) -> Tensor:
        """Return the state [events, H] after each of `inputs`, the embeddings of packed events."""
        if self.feeds_user:
            inputs = torch.cat([inputs, user.index_select(0, slots)], dim=1)
        return run_gru(self.session_gru, inputs, batch_sizes, first)

    def run_sessions(
        self, items: np.ndarray, lengths: np.ndarray, first: Tensor, user: Tensor
    ) -> Tensor:
        tensor = partial(torch.as_tensor, device=first.device)
        if len(lengths) == 1 and first.is_cpu and not self.feeds_user:  # there is nothing to pack
            inputs = self.embed(tensor(items), self.items)
            return run_on_cpu(self.session_gru, inputs, [1] * len(items), first)
        packing = Packing(lengths)
        events = packing.positions(offsets(lengths))
        order = tensor(packing.order)
        packed = self.run_packed(
            self.embed(tensor(items[events]), self.items),
            torch.from_numpy(packing.batch_sizes),
            tensor(packing.slots),
            first[order],
            user[order],
        )
        return torch.empty_like(packed).index_copy_(0, tensor(events), packed)
