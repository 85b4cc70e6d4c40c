import pytest
import torch

from hgru_gym._support import products


@pytest.mark.parametrize("rows", [(170,), (10, 17)])
@pytest.mark.parametrize("with_bias", [False, True])
def test_a_large_product_and_its_gradients_are_torchs(rows, with_bias):
    torch.manual_seed(0)
    inputs, table = torch.randn(*rows, 130), torch.randn(140, 131)
    leaves = [inputs.requires_grad_(), table.requires_grad_()]
    arguments = (inputs, table[:, 1:], table[:, 0] if with_bias else None)
    weights, results = torch.randn(*rows, 140), []
    for linear in (products.linear, torch.nn.functional.linear):
        outputs = linear(*arguments).relu_()
        with torch.no_grad():
            unrecorded = linear(*arguments)
        results.append([outputs, unrecorded, *torch.autograd.grad(outputs, leaves, weights)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
