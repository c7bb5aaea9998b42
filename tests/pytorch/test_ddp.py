import pytest

from tests.models import assert_same_weights, batches, loader, search_in_plain_pytorch, trainer, with_line_search


@pytest.mark.hpu(ranks=2)
def test_a_line_search_follows_the_loss_of_all_ranks(lazy):
    model = with_line_search()
    trainer(strategy="hpu_ddp", max_epochs=2).fit(model, loader(batches(1)))
    assert_same_weights(model, search_in_plain_pytorch(steps=2), atol=1e-4)
