"""The optimizers that only CUDA has, as far as a CPU can show them."""

import pytest
import torch

from embeddings.train import optimizers
from tests.support import shop
from tests.support.jobs import CPU
from tests.support.ranks import on_ranks
from training.fit.trainer import Trainer

RATES = {"lamb": 5e-3, "partial_rowwise_lamb": 5e-3, "lars_sgd": 2.0}
EPSILON = 1e-5 / 4096


def lamb(weights, gradient, state, step, rate, decay, per_row):
    """arXiv 1904.00962, with each row as a layer and no guard on the ratio, as FBGEMM has it."""
    mean, square = state
    mean.lerp_(gradient, 0.1)
    square.lerp_(gradient.square().mean(1, keepdim=True) if per_row else gradient.square(), 0.001)
    update = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + EPSILON)
    update += decay * weights
    weights -= rate * norm(weights) / norm(update) * update


def lars(weights, gradient, state, rate, decay):
    """arXiv 1708.03888, likewise."""
    ratio = 0.001 * norm(weights) / (norm(gradient) + decay * norm(weights))
    weights -= state[0].mul_(0.9).add_(rate * ratio * (gradient + decay * weights))


def norm(rows):
    return rows.square().sum(1, keepdim=True).sqrt()


def after_steps(optimizer, gradient, steps, decay, adjust):
    weights = torch.randn(4, 16, generator=torch.Generator().manual_seed(0)) * 0.01
    state = [torch.zeros_like(weights) for _ in range(2)]
    for step in range(1, steps + 1):
        adjusted = adjust(gradient.expand(4, 16).clone())
        if optimizer == "lars_sgd":
            lars(weights, adjusted, state, RATES[optimizer], decay)
        else:
            lamb(weights, adjusted, state, step, RATES[optimizer], decay, "rowwise" in optimizer)
    return weights


@pytest.mark.parametrize("optimizer", RATES)
def test_a_row_without_gradient_stays_finite_and_others_learn_as_before(optimizer):
    decay = optimizers.fused_parameters(optimizer, uvm_cache=False).get("weight_decay", 0)
    ours = (decay, lambda gradient: optimizers.keep_off_zero(gradient, optimizer))
    unguarded = (0, lambda gradient: gradient)
    none, usual = torch.zeros(16), torch.linspace(-1e-4, 1e-4, 16)

    assert after_steps(optimizer, none, 1, *unguarded).isnan().all()
    assert after_steps(optimizer, none, 10_000, *ours).abs().max() < 0.05
    moved, expected = (after_steps(optimizer, usual, 50, *way) for way in (ours, unguarded))
    torch.testing.assert_close(moved, expected, rtol=0, atol=2e-5)


def counted_steps(run):
    (trainer := Trainer(run, CPU)).fit()
    counts = {
        int(count) for kernel in trainer.tables.fused for count in (kernel.iter, kernel.iter_cpu)
    }
    return counts, trainer.state.total_steps


@pytest.mark.parametrize("job", [shop.CLICKS, shop.BUYS], ids=["binary", "retrieval"])
def test_validation_lookups_are_no_steps_to_adam(home, job):
    ((counts, steps),) = on_ranks(
        1, counted_steps, home.prepare(shop.but(job, train={"epochs": 2}))
    )
    assert counts == {steps}
