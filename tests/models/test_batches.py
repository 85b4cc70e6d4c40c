import copy

import numpy as np
import pytest
import torch

from hgru_gym.models import hgru4rec_training as training
from hgru_gym.models.hgru4rec import HGRU4REC
from hgru_gym.models.hgru4rec_batches import UserParallelBatches
from hgru_gym.models.hgru4rec_training import GradientStep, sparse_rows
from hgru_gym.models.losses import NegativeSampler
from hgru_gym.models.settings import ModelSettings
from tests.support import NO_DROPOUT, log_of, random_users


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("lanes", "ranks"), [(1, 1), (3, 1), (500, 1), (None, 1), (2, 3)])
def test_each_target_is_seen_once_an_epoch(seed, lanes, ranks):
    log = log_of(random_users(seed), 40)
    log.items[:] = np.arange(len(log.items))
    log.item_ids[:] = map(str, log.items)
    sessions, seen = log.sessions("train"), []
    for rank in range(ranks):
        batches = UserParallelBatches(
            log, sessions, ModelSettings(lanes=lanes, piece_length=4), 0, rank, ranks
        )
        for step in range(batches.steps):
            if batch := batches.get(1, step, "cpu"):
                assert len(batch.rows.unique()) == len(batch.rows)
                assert (batch.rows[batch.inputs[batch.scored]] + 1).equal(batch.rows[batch.targets])
                seen += batch.rows[batch.targets].tolist()
    assert sorted(seen) == log.targets(sessions).tolist()


def test_a_huge_session_or_user_adds_only_its_share_of_steps():
    users = [[np.zeros(100_000)], [np.zeros(3)] * 10_000, *random_users(0)]
    log = log_of(users, 40)
    batches = UserParallelBatches(log, np.arange(len(log.session_users)), ModelSettings(), seed=0)
    assert batches.steps < 1.1 * len(log.items) / 600


def test_negatives_come_up_as_often_as_the_correction_assumes():
    settings = ModelSettings(negatives=200_000, negative_alpha=0.5)
    sampler = NegativeSampler(np.array([100, 25, 4, 0]), settings)
    items, counts, expected = sampler.draw(np.array([0]), np.random.default_rng(0))
    assert items.tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(expected / 200_000, np.array([10, 5, 2, 1]) / 18, rtol=1e-6)
    np.testing.assert_allclose(counts, expected, rtol=0.03)


def test_a_step_is_dense_adagrad_on_the_rows_that_it_touches():
    ours = HGRU4REC(6, ModelSettings(hidden_size=2, learning_rate=0.1, weight_decay=0.3))
    theirs, rows, start = copy.deepcopy(ours), torch.tensor([4, 0, 3]), ours.items.clone()
    adagrad = ours.make_optimizer()
    items, *layers = theirs.parameters()
    groups = [{"params": [items]}, {"params": layers, "lr": 0.1 * ours.settings.layer_share}]
    plain = torch.optim.Adagrad(groups, 0.1, 0, 0.3, 1e-10, 0)
    for _ in range(5):
        for weight, twin in zip(ours.parameters(), theirs.parameters(), strict=True):
            twin.grad = torch.randn_like(weight)
            weight.grad = twin.grad.clone()
        ours.items.grad = sparse_rows(rows, ours.items.grad[rows], (6, 3), True)
        GradientStep(ours, None, None).update(adagrad)
        plain.step()
    theirs.items.data[[1, 2, 5]] = start[[1, 2, 5]]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("bf16", [False, True])
def test_a_step_trains_every_layer_and_only_the_rows_it_touches(bf16):
    log = log_of(random_users(0, sessions=(3, 5), lengths=(3, 6)), 500)
    settings = ModelSettings(hidden_size=8, negatives=5, lanes=2)
    network, lanes = HGRU4REC(500, settings), torch.zeros(2, 2, 8)
    before = {name: value.clone() for name, value in network.state_dict().items()}
    batches, touched = UserParallelBatches(log, log.sessions("train"), settings, 0), set()
    adagrad = network.make_optimizer()
    for step in range(4):
        batch = batches.get(0, step, "cpu")
        backward = GradientStep(network, lanes, torch.Generator().manual_seed(step))
        with torch.autocast("cpu", enabled=bf16):
            backward(batch)
        backward.update(adagrad)
        touched |= set(batch.rows.tolist())
    assert all((value != before[name]).any() for name, value in network.state_dict().items())
    assert set((network.items != before["items"]).any(1).nonzero()[:, 0].tolist()) == touched


@pytest.mark.parametrize("loss", ["cross-entropy", "top1-max", "bpr"])
@pytest.mark.parametrize("shape", [{}, {"propagation": "all", "in_batch_negatives": True}])
def test_padded_steps_have_one_shape_and_the_same_gradients(loss, shape):
    log = log_of(random_users(0, users=9), 40)
    options = {"hidden_size": 8, "negatives": 9, "lanes": 4, "piece_length": 5, "loss": loss}
    settings = ModelSettings(**options, **shape, **NO_DROPOUT)
    network, batches = (
        HGRU4REC(40, settings),
        UserParallelBatches(log, log.sessions("train"), settings, 0),
    )
    lanes, shapes = torch.zeros(2, 4, 2, 8), set()
    for step in range(batches.steps):
        results = []
        for pad in (0, 1):
            batch = batches.get(0, step, "cpu", pad)
            total = GradientStep(network, lanes[pad], None)(batch)
            grads = [weight.grad.to_dense() for weight in network.parameters()]
            results.append([total, lanes[pad], network.items.grad.indices(), *grads])
        torch.testing.assert_close(*results)
        if step < batches.steps - 1:
            shapes.add(tuple(part.shape for part in batch if isinstance(part, torch.Tensor)))
    assert len(shapes) == 1


def test_the_update_of_a_padded_step_is_adagrads():
    log = log_of(random_users(0, users=9), 40)
    settings = ModelSettings(hidden_size=8, negatives=9, lanes=4, piece_length=5, **NO_DROPOUT)
    batches, results = UserParallelBatches(log, log.sessions("train"), settings, 0), []
    for pad in (False, True):
        network = HGRU4REC(40, settings)
        backward, adagrad = (
            GradientStep(network, torch.zeros(4, 2, 8), None),
            network.make_optimizer(),
        )
        for step in range(4):
            backward(batches.get(0, step, "cpu", pad))
            backward.update(adagrad)
            assert network.items.grad is None  # so torch's own step had nothing to do
        results.append([[weight, adagrad.state[weight]["sum"]] for weight in network.parameters()])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_a_step_with_no_batch_has_zero_gradients_and_touches_no_item():
    network = HGRU4REC(5, ModelSettings(hidden_size=4))
    backward = GradientStep(network, torch.zeros(1, 2, 4), None)
    backward(None)
    assert not any(weight.grad.to_dense().any() for weight in network.parameters())
    items = network.items.clone()
    backward.update(network.make_optimizer())
    assert network.items.equal(items)


def test_one_huge_piece_is_no_reason_to_pad_every_lane_to_it():
    log = log_of([[np.zeros(5000)], *random_users(0, users=500)], 40)
    batches = UserParallelBatches(log, np.arange(1000), ModelSettings(piece_length=5000), seed=0)
    assert batches.get(0, 0, "cpu", pad=True).target_mask is None


@pytest.mark.parametrize("loss", ["cross-entropy", "bpr-max"])
def test_bfloat16_products_give_nearly_the_gradients_of_float32(loss, monkeypatch):
    monkeypatch.setattr(training, "has_bfloat16", lambda: True)
    monkeypatch.setattr(training, "_MIN_BFLOAT16_SIZE", 0)
    log, found = log_of(random_users(0, users=20), 40), []
    for bfloat16 in (False, True):
        settings = ModelSettings(
            hidden_size=16, negatives=20, lanes=9, loss=loss, bfloat16=bfloat16
        )
        network = HGRU4REC(40, settings)
        scheme = training.LaneTraining(network, log, log.sessions("train"), 0, 0, 1)
        scheme.start(False, None)
        losses = torch.stack([scheme.backward(0, step) for step in range(3)])
        found.append([losses, *(weight.grad.to_dense() for weight in network.parameters())])
    for exact, rounded in zip(*found, strict=True):
        assert 0 < (rounded - exact).norm() < 0.03 * exact.norm()
