import pytest
import torch

from tests.models import Regression, assert_same_weights, batches, loader, mlp, trainer


@pytest.mark.hpu(ranks=2)
def test_a_line_search_follows_the_loss_of_all_ranks(lazy):
    def make():
        return Regression(mlp, lambda p: torch.optim.LBFGS(p, max_iter=4, line_search_fn="strong_wolfe"))

    def closure():
        optimizer.zero_grad()
        loss = sum(reference.loss(batches(1, of_rank=r)[0]) for r in range(2)) / 2
        loss.backward()
        return loss

    model, reference = make(), make()
    trainer(strategy="hpu_ddp", max_epochs=2).fit(model, loader(batches(1)))
    optimizer = reference.configure_optimizers()
    for _ in range(2):
        optimizer.step(closure)
    assert_same_weights(model, reference, atol=1e-4)
