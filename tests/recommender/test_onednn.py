import pytest
import torch

from recommender.models.neural import onednn


@pytest.mark.parametrize(("relu", "bias"), [(True, True), (False, False)])
def test_onednn_gives_the_values_and_gradients_of_torch(monkeypatch, relu, bias):
    torch.manual_seed(0)
    layer, x = onednn.Linear(100, 60, bias=bias), torch.randn(256, 100, requires_grad=True)
    results = []
    for is_on in (True, False):
        monkeypatch.setattr(onednn, "ONEDNN", is_on)
        out = layer(x, relu)
        assert ("Product" in out.grad_fn.name()) == is_on
        results.append([out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
