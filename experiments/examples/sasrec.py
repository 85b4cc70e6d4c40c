"""A SASRec-style transformer (Kang and McAuley, 2018) as the backbone.

hgru run LOG --out runs/sasrec --model.backbone experiments.examples.sasrec.SASRec
"""

import torch
from torch import Tensor, nn

import hgru_gym

RECENCY_DECAY = 0.85
SEEN_GAIN = 3.0


class SASRec(hgru_gym.Windowed):
    """Causal self-attention over a user's latest events, with tied item embeddings."""

    def __init__(
        self,
        n_items: int,
        hidden_size: int = 160,
        layers: int = 1,
        heads: int = 2,
        context: int = 192,
        dropout: float = 0.35,
        learning_rate: float = 1e-3,
        item_rate: float = 3e-3,
        weight_decay: float = 0.05,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.context = context
        self.learning_rate = learning_rate
        self.item_rate = item_rate
        self.weight_decay = weight_decay
        self.output_embeddings = nn.Parameter(0.05 * torch.randn(n_items, hidden_size))
        self.output_bias = nn.Parameter(torch.zeros(n_items))
        self.positions = nn.Parameter(0.02 * torch.randn(context, hidden_size))
        # Added to a session's first event, so that attention can tell where the past ends.
        self.opening = nn.Parameter(0.02 * torch.randn(hidden_size))
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                hidden_size, heads, hidden_size, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(hidden_size)
        # Without it, the residual stream would rank the item that was just seen first.
        self.project = nn.Linear(hidden_size, hidden_size)
        # Not in SASRec: a path around attention from the session's latest items. It learns
        # whether they come up again, where other libraries filter out seen items.
        self.seen = nn.Linear(hidden_size, hidden_size, bias=False)
        nn.init.zeros_(self.seen.weight)

    def forward(self, items: Tensor, opens: Tensor) -> Tensor:
        length = items.shape[1]
        embedded = nn.functional.embedding(items, self.output_embeddings)
        states = embedded + self.positions[:length] + opens[..., None] * self.opening
        states = self.dropout(states * self.hidden_size**0.5)
        mask = nn.Transformer.generate_square_subsequent_mask(length, items.device, states.dtype)
        for block in self.blocks:
            states = block(states, mask, is_causal=True)
        steps, sessions = torch.arange(length, device=items.device), opens.cumsum(1)
        recency = (RECENCY_DECAY ** (steps[:, None] - steps).abs()).tril().to(states.dtype)
        seen = (recency * (sessions[:, :, None] == sessions[:, None])) @ embedded
        return self.dropout(self.project(self.norm(states))) + SEEN_GAIN * self.seen(seen)

    def item_tables(self) -> dict[str, int]:
        return {"output_embeddings": 0, "output_bias": 0}

    def make_optimizer(self) -> torch.optim.Optimizer:
        # An item's row has a gradient in few steps, so it takes larger ones.
        table = [self.output_embeddings, self.output_bias]
        body = [x for name, x in self.named_parameters() if not name.startswith("output_")]
        groups = [{"params": table, "lr": self.item_rate}, {"params": body}]
        return torch.optim.AdamW(
            groups, self.learning_rate, weight_decay=self.weight_decay, fused=True
        )
