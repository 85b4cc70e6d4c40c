import numpy as np
import pytest
import torch

from hgru_gym.models.frozen import FrozenModel
from hgru_gym.models.settings import ModelSettings
from hgru_gym.models.trace import Trace
from hgru_gym.models.training import PieceTraining
from tests.backbones import Transformer
from tests.support import log_of, random_users


def plain_state(network, sessions):
    """After the last known event of `sessions`, from one window read on its own."""
    known = [session[session < len(network.output_bias)] for session in sessions]
    items = [item for session in known for item in session.tolist()]
    opens = [place == 0 for session in known for place in range(len(session))]
    while len(items) > network.context:
        del items[: network.context // 2], opens[: network.context // 2]
    if not items:
        return torch.zeros(network.hidden_size)
    return network(torch.tensor([items]), torch.tensor([[True, *opens[1:]]]))[0, -1]


@pytest.mark.parametrize("context", [2, 7, 20])
def test_states_equal_one_window_at_a_time_with_unknown_items_and_overlapping_sessions(context):
    log = log_of(random_users(1, n_items=12, lengths=(1, 9)), 12)
    log.past_counts[::3] = (log.past_counts[::3] - 1).clip(min=0)
    network = Transformer(8, hidden_size=8, context=context)
    trace, sessions = (
        Trace(FrozenModel(network), log),
        np.arange(len(log.session_users))[::-1].copy(),
    )
    firsts, states = [], []
    for session, *bounds in zip(sessions, *log.past(sessions), strict=True):
        past, own = list(map(log.session_items, range(*bounds))), log.session_items(session)
        firsts.append(plain_state(network, past))
        states += [plain_state(network, [*past, own[: n + 1]]) for n in range(len(own))]
    torch.testing.assert_close(trace.starts(sessions)[0], torch.stack(firsts))
    torch.testing.assert_close(trace.states(sessions), torch.stack(states))


@pytest.mark.parametrize("ranks", [1, 3])
def test_an_epoch_has_each_target_once_in_pieces_of_one_user(ranks, monkeypatch):
    sizes = np.random.default_rng(0).integers(1, 20, 60)
    items = np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])  # an item names its event
    log = log_of([items[start : start + 5] for start in range(0, 60, 5)], sizes.sum())
    settings = ModelSettings(backbone={"class_path": "a.B", "context": 8, "hidden_size": 4})
    network, sessions = Transformer.build(log.n_items, settings, 0), log.sessions("train")
    shown, targets, encode = [], [], network.encode
    monkeypatch.setattr(network, "encode", lambda log, s: shown.append(log) or encode(log, s))
    for rank in range(ranks):
        scheme = PieceTraining(network, log, sessions, 0, rank, ranks)
        draw = scheme._sampler.draw
        scheme._sampler.draw = lambda own, rng, draw=draw: targets.extend(own) or draw(own, rng)
        for step in range(scheme.steps):
            scheme.backward(0, step)
    assert sorted(targets) == log.targets(sessions).tolist()
    for part in shown:
        for piece in np.split(part.items, part.session_offsets[part.user_offsets[1:-1]]):
            assert len(piece) <= 8
            assert len(set(log.session_users[log.session_of_event[piece]])) == 1
