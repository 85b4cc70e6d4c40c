import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

from hgru_gym.models import ops
from hgru_gym.models.hgru4rec_batches import UserParallelBatches
from hgru_gym.models.hgru4rec_training import forward_lanes
from hgru_gym.models.ops import run_gru
from hgru_gym.models.trace import Trace
from tests import references
from tests.support import NO_DROPOUT, log_of, random_model, random_trace, random_users

SHAPES = [{}, {"propagation": "all"}, {"hierarchical": False}, {"tied_embeddings": False}]


def test_packed_gru_matches_torch_forwards_and_backwards():
    torch.manual_seed(0)
    gru, sizes = torch.nn.GRU(4, 5).double(), torch.tensor([4, 4, 3, 1])
    inputs, first = (torch.randn(shape).double().requires_grad_() for shape in [(12, 4), (4, 5)])
    results = (
        run_gru(gru, inputs, sizes, first),
        gru(PackedSequence(inputs, sizes), first[None])[0].data,
    )
    torch.testing.assert_close(*results)
    leaves, weights = [inputs, first, *gru.parameters()], torch.randn(12, 5)
    torch.testing.assert_close(*(torch.autograd.grad((x * weights).sum(), leaves) for x in results))


def test_the_fused_gru_carries_its_state_across_spans(monkeypatch):
    monkeypatch.setattr(ops, "_MAX_CUDNN_STEPS", 2)
    arguments = (
        torch.nn.GRU(4, 5),
        torch.randn(13, 4),
        torch.tensor([4, 4, 3, 1, 1]),
        torch.randn(4, 5),
    )
    torch.testing.assert_close(ops._run_cudnn(*arguments), run_gru(*arguments))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("chunk", [5, 1000])
def test_replay_equals_a_plain_loop_for_each_user_alone(shape, chunk, monkeypatch):
    monkeypatch.setattr("hgru_gym.models.trace.CHUNK_EVENTS", chunk)
    users = random_users(3)
    log = log_of(users, 40)
    model = random_model(log, **shape)
    trace, sessions = Trace(model, log), np.arange(len(log.session_users))
    plain = [session for user in users for session in references.trace(model.network, user)]
    trace.states(sessions[3::4])  # what was asked before must not matter
    torch.testing.assert_close(
        trace.states(sessions), torch.stack([s for p in plain for s in p[2]])
    )
    ranked = [state for session in plain for state in session[2][:-1]]
    assert trace.ranks(sessions).tolist() == [
        references.rank(references.scores(model.network, state), target)
        for state, target in zip(ranked, log.items[log.targets(sessions)], strict=True)
    ]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("lanes", [1, 4])
def test_training_sees_the_states_of_replay(shape, lanes):
    # Users of one size fill whole lanes, and every item occurs once, so it names its event.
    users = np.arange(8 * 3 * 7).reshape(8, 3, 7)
    log = log_of(users, users.size)
    model = random_model(log, lanes=lanes, piece_length=3, **NO_DROPOUT, **shape)
    network, sessions = model.network, np.arange(24)
    expected = Trace(model, log).states(sessions)
    batches, state = (
        UserParallelBatches(log, sessions, network.settings, seed=0),
        torch.ones(lanes, 2, 8),
    )
    for epoch in range(2):
        for step in range(batches.steps):
            batch = batches.get(epoch, step, "cpu")
            states = forward_lanes(network, network.items[batch.rows], batch, state, None)
            torch.testing.assert_close(states, expected[batch.rows[batch.targets] - 1])


def test_a_direction_raises_its_own_item_by_three():
    model = random_model(log_of(random_users(0), 40))
    raised = model.directions @ model.network.output_embeddings.T
    weights = (1 + model.rules.before_counts.sum(1)).sqrt()
    torch.testing.assert_close(
        raised.diag() - raised @ weights / weights.sum(), torch.full((40,), 3.0)
    )


def test_the_fused_gru_leaves_the_users_cudnn_flags_alone(monkeypatch, request):
    cudnn, gru, seen = torch.backends.cudnn, torch.nn.GRU(4, 5).requires_grad_(False), []
    monkeypatch.setattr(cudnn, "deterministic", True)
    cudnn.conv.fp32_precision = "ieee"
    request.addfinalizer(lambda: setattr(cudnn.conv, "fp32_precision", "tf32"))
    gru.register_forward_hook(
        lambda *_: seen.append((cudnn.deterministic, cudnn.rnn.fp32_precision))
    )
    ops._run_cudnn(gru, torch.randn(2, 4), torch.tensor([1, 1]), torch.randn(1, 5))
    assert seen == [(True, "ieee")]
    assert cudnn.rnn.fp32_precision == "tf32"


def test_dropout_zeroes_its_share_of_a_state_and_scales_up_the_rest():
    log, found = log_of(random_users(0, users=30), 40), []
    for rate in (0, 0.25):
        network = random_model(log, lanes=16, **NO_DROPOUT | {"session_dropout": rate}).network
        batch = UserParallelBatches(log, log.sessions("train"), network.settings, 0).get(
            0, 0, "cpu"
        )
        lanes, generator = torch.zeros(16, 2, 8), torch.Generator().manual_seed(0)
        found.append(forward_lanes(network, network.items[batch.rows], batch, lanes, generator))
    plain, dropped = found
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.05)
    torch.testing.assert_close(dropped, plain * (dropped != 0) / 0.75)


@pytest.mark.parametrize("settings", [{}, {"propagation": "all"}, {"tied_embeddings": False}])
def test_one_session_alone_gets_the_states_that_it_gets_among_others(settings):
    network = random_trace(0, model=settings).model.network
    items, (first, user) = np.arange(30) % 17, torch.rand(2, 2, 8)
    together = network.run_sessions(items, np.array([25, 5]), first, user)
    alone = network.run_sessions(items[:25], np.array([25]), first[:1], user[:1])
    torch.testing.assert_close(alone, together[:25])


@pytest.mark.parametrize("value", [0, 1e-6, 0.3, -2.5, 8.7, -9.5, 1e30, -np.inf, np.nan])
def test_the_compiled_tanh_is_numpys_and_stays_within_its_bounds(value):
    found = ops._tanh(np.float32(value))
    np.testing.assert_allclose(found, np.tanh(value), rtol=5e-7)
    assert not abs(found) > 1
