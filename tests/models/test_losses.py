from typing import get_args

import pytest
import torch

from hgru_gym.models import losses
from hgru_gym.models.settings import Loss, ModelSettings
from tests import references

# Two rows share a target, which is also a negative; the last target is no negative.
TARGETS = torch.tensor([1, 1, 3, 5])
COUNTS, EXPECTED = torch.tensor([1.0, 2, 3, 1]), torch.tensor([0.5, 2, 1, 4])
CASES = [(name, False) for name in get_args(Loss)] + [("top1-max", True), ("bpr", True)]


@pytest.mark.parametrize(("name", "tanh"), CASES)
def test_loss_and_gradient_match_the_formula(name, tanh):
    torch.manual_seed(0)
    states, outputs = (torch.randn(shape).double().requires_grad_() for shape in [(4, 3), (6, 4)])
    settings = ModelSettings(loss=name, tanh_scores=tanh, bpr_penalty=0.3)
    fast = losses.sampled_loss(
        settings, states, outputs, TARGETS, COUNTS.double(), EXPECTED.double()
    )
    slow = 0
    for state, target in zip(states, TARGETS, strict=True):
        scores = outputs[:, :3] @ state + outputs[:, 3]
        scores = scores.tanh() if tanh else scores
        drawn = [item for item in range(4) for _ in range(int(COUNTS[item])) if item != target]
        correction = EXPECTED.double()[drawn].log() * (name == "cross-entropy")
        slow += references.loss(name, scores[target], scores[drawn] - correction, 0.3)
    torch.testing.assert_close(fast, slow)
    grads = [torch.autograd.grad(2 * value, [states, outputs]) for value in (fast, slow)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("name", get_args(Loss))
@pytest.mark.parametrize("sign", [1, -1])
def test_loss_is_finite_at_extreme_scores(name, sign):
    outputs = (sign * torch.tensor([[100.0, 0], [-100, 0]] * 3)).requires_grad_()
    states = torch.ones(4, 1, requires_grad=True)
    loss = losses.sampled_loss(ModelSettings(loss=name), states, outputs, TARGETS, COUNTS, EXPECTED)
    loss.backward()
    assert all(value.isfinite().all() for value in (loss, states.grad, outputs.grad))


@pytest.mark.parametrize("name", get_args(Loss))
def test_a_target_with_only_itself_as_negative_costs_nothing(name):
    states, outputs = torch.ones(1, 2, requires_grad=True), torch.ones(1, 3)
    one = torch.ones(1)
    loss = losses.sampled_loss(
        ModelSettings(loss=name), states, outputs, (one - 1).long(), one, one
    )
    loss.backward()
    assert loss == 0
    assert not states.grad.any()
