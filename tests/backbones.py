"""Small backbones as a user would write them."""

import torch
from torch import nn

import hgru_gym
from experiments.examples.sasrec import SASRec
from hgru_gym.models.settings import ModelSettings

SMALL = {"hidden_size": 16, "context": 8}
TRANSFORMER = ModelSettings(
    backbone={"class_path": "tests.backbones.Transformer", "init_args": SMALL}, epochs=3
)


class Transformer(SASRec):
    step_events = 128


class Lstm(hgru_gym.Windowed):
    """Untied, with a padding row and a buffer."""

    hidden_size, context, step_events = 12, 10, 128

    def __init__(self, n_items):
        super().__init__()
        self.inputs, self.outputs = nn.Embedding(n_items + 1, 12, 0), nn.Linear(12, n_items)
        self.lstm, self.norm = nn.LSTM(12, 12, batch_first=True), nn.BatchNorm1d(12)

    output_embeddings = property(lambda self: self.outputs.weight)
    output_bias = property(lambda self: self.outputs.bias)

    def forward(self, items, opens):
        return self.norm(self.lstm(self.inputs(items + 1))[0].mT).mT

    def make_optimizer(self):
        return torch.optim.Adam(self.parameters(), 0.02)


class Decay(hgru_gym.Recurrent):
    hidden_size, context, step_events = 12, 16, 256

    def __init__(self, n_items):
        super().__init__()
        self.output_embeddings = nn.Parameter(0.1 * torch.randn(n_items, 12))
        self.output_bias, self.mix = nn.Parameter(torch.zeros(n_items)), nn.Linear(12, 12)

    def step(self, items, state, user):
        return state / 2 + self.output_embeddings[items]

    def end_session(self, state, user):
        return (state + user) / 2

    def start_session(self, user):
        return self.mix(user)

    def make_optimizer(self):
        return torch.optim.Adam(self.parameters(), 0.03)
