import numpy as np
import pytest
import torch

from hgru_gym import HGRU4REC, Backbone, InputError, Windowed, check_backbone
from hgru_gym.models.settings import ModelSettings
from tests.backbones import SMALL, Decay, Lstm, Transformer


class Plain(Backbone):
    hidden_size, context = 4, 8

    def __init__(self, n_items):
        super().__init__()
        self.output_embeddings, self.output_bias = torch.randn(n_items, 4), torch.zeros(n_items)

    def sums(self, log, firsts, stops):
        bounds = zip(log.session_offsets[firsts], log.session_offsets[stops], strict=True)
        return torch.stack([self.output_embeddings[log.items[a:b]].sum(0) for a, b in bounds])

    def first(self, log, sessions):
        return self.sums(log, *log.past(sessions))

    def events(self, log, sessions):
        return self.output_embeddings[log.items[log.events(sessions)]]

    def encode(self, log, sessions):
        return self.first(log, sessions), self.events(log, sessions)


def changed(base, method, change):
    """`base`, with `change(self, result, *arguments)` over one of its methods."""

    def wrong(self, *arguments):
        return change(self, getattr(base, method)(self, *arguments), *arguments)

    return type("Wrong", (base,), {method: wrong})


def with_first(bounds):
    return changed(Plain, "first", lambda self, _, log, s: self.sums(log, *bounds(log, s)))


def one_ahead(self, _, log, sessions):
    return self.output_embeddings[log.items.take(log.events(sessions) + 1, mode="clip")]


@pytest.mark.parametrize(
    "make",
    [Plain, Lstm, Decay, Transformer, lambda n: HGRU4REC(n, ModelSettings(propagation="all"))],
)
def test_a_sound_backbone_passes_and_is_left_as_it_was(make):
    network = make(30)
    weights = {name: x.clone() for name, x in network.state_dict().items()}
    draws = torch.get_rng_state()
    check_backbone(network)
    torch.testing.assert_close(dict(network.state_dict()), weights, rtol=0, atol=0)
    assert network.training and all(weight.requires_grad for weight in network.parameters())
    assert torch.get_rng_state().equal(draws)


def lengths_of(log, sessions):
    return torch.tensor(np.repeat(*[log.session_lengths[sessions]] * 2))[:, None]


def with_bfloat16_buffer(n_items):
    network = Decay(n_items)
    network.register_buffer("unstorable", torch.ones(1).bfloat16())
    return network


FAULTS = [
    ("the future", changed(Plain, "events", one_ahead)),
    ("the future", changed(Lstm, "forward", lambda _, x, *a: x + x.roll(-1, 1) / 100)),
    ("the future", changed(Plain, "events", lambda _, x, *a: x / lengths_of(*a))),
    ("the future", with_first(lambda log, s: (s, s + 1))),
    (
        "the future",
        with_first(lambda log, s: (s + 1, log.user_offsets[log.session_users[s] + 1])),
    ),
    ("the future", with_first(lambda log, s: (log.past(s)[0], s))),
    ("mixes users", with_first(lambda log, s: (0 * s, s))),
    ("mixes users", changed(Decay, "step", lambda _, x, *a: x - x.mean(0))),
    ("the future", changed(Plain, "first", lambda _, x, log, s: x * bool(s[0] == 0))),
    ("mixes users", changed(Decay, "end_session", lambda _, x, *a: x + x.mean(0))),
    ("mixes users", changed(Decay, "start_session", lambda _, x, *a: x + x.mean(0))),
    ("each time", changed(Lstm, "forward", lambda _, x, *a: torch.dropout(x, 0.1, True))),
    ("each time", changed(Decay, "step", lambda _, x, *a: torch.dropout(x, 0.1, True))),
    ("NaN", changed(Lstm, "forward", lambda _, x, *a: x.log())),
    ("forward gave", changed(Lstm, "forward", lambda _, x, *a: x[:, -1])),
    ("shapes", changed(Plain, "events", lambda _, x, *a: x[1:])),
    ("shapes", changed(Plain, "encode", lambda _, x, *a: x[1])),
    ("dtypes", changed(Plain, "events", lambda _, x, *a: x.double())),
    ("shapes", changed(Decay, "start_session", lambda _, x, *a: x[:, :3])),
    ("empty session", changed(Plain, "events", lambda _, x, *a: x + 0 * x[0])),
    ("the future", changed(Decay, "run_sessions", lambda _, x, *a: x.roll(-1, 0))),
    ("run_sessions gives", changed(Decay, "run_sessions", lambda _, x, *a: x / 2)),
    ("float32", lambda n: Decay(n).double()),
    ("BFloat16", with_bfloat16_buffer),
    ("state_bound", type("Wrong", (Plain,), {"state_bound": 0.5})),
    ("hidden_size", type("Wrong", (Plain,), {"hidden_size": None})),
    ("shapes", type("Wrong", (Plain,), {"hidden_size": 5})),
    ("lacks a method", type("Wrong", (Lstm,), {"forward": Windowed.forward})),
    ("no backbone", lambda n: torch.nn.Linear(n, 2)),
]


@pytest.mark.parametrize(("message", "make"), FAULTS, ids=[message for message, _ in FAULTS])
def test_each_fault_is_named(message, make):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=message):
        check_backbone(make(30))


def test_a_transformer_without_its_mask_is_caught():
    network = Transformer(30, **SMALL)
    network.blocks[0].forward = lambda x, *_, run=network.blocks[0].forward, **__: run(x)
    with pytest.raises(InputError, match="sees the future"):
        check_backbone(network)
