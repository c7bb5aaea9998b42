import random

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu._core.distributed.store import Exchange
from lightning_hpu._core.distributed.surplus import SharedEpoch
from tests.processes import fork_ranks

RANKS = 3


@pytest.mark.filterwarnings("ignore:The (ranks have unequal|epoch ends)")
def test_all_batches_but_an_incomplete_step_arrive_once_and_unchanged():
    draw = random.Random(0)
    shares = [[draw.choice([0, 1, 2, 5, 9]) for _ in range(RANKS)] for _ in range(20)]
    whole = torch.arange(4 << 20)
    awkward = {
        "beyond the store's limit": whole[: 3 << 19],
        "strided": whole[5:17].view(3, 4).T,
        "types": (torch.tensor(1.5, dtype=torch.bfloat16), torch.tensor([True]), torch.empty(0, 2), None),
    }

    def job():
        dist.init_process_group("gloo")
        rank, exchange = dist.get_rank(), Exchange("test")
        epochs = [list(SharedEpoch(((rank, n) for n in range(counts[rank])), exchange)) for counts in shares]
        (batch,) = SharedEpoch(iter([awkward] * RANKS if rank == 1 else []), exchange)
        torch.testing.assert_close(batch, awkward, atol=0, rtol=0)
        assert rank == 1 or batch["strided"].untyped_storage().nbytes() == 12 * 8
        dist.barrier()
        return epochs

    for counts, *of_ranks in zip(shares, *fork_ranks(job, ranks=RANKS, cards=0), strict=True):
        assert [len(batches) for batches in of_ranks] == [sum(counts) // RANKS] * RANKS
        given = [batch for batches in of_ranks for batch in batches]
        assert len(set(given)) == len(given)
        for rank, batches in enumerate(of_ranks):
            assert batches[: min(counts)] == [(rank, n) for n in range(min(counts))]


def test_a_batch_that_cannot_be_pickled_is_refused():
    def job():
        dist.init_process_group("gloo")
        next(SharedEpoch(iter([lambda: None] * 2 * dist.get_rank()), Exchange("test")))

    with pytest.raises(pytest.fail.Exception, match=f"{MisconfigurationException.__name__}.*cannot be pickled"):
        fork_ranks(job, ranks=2, cards=0)
