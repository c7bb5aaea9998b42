import itertools
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset

from lightning_hpu.data import LengthBuckets, StaticLoader
from tests.models import Regression, assert_same_weights, batches, mlp, trainer
from tests.processes import fork_ranks

seeded = settings(max_examples=80, derandomize=True, database=None, deadline=None)
SAMPLES = list(zip(*batches(1, size=11, of_rank=0)[0], strict=True))


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def on_every_rank(ranks, make_loader):
    loaded = []
    for rank in range(ranks):
        with patch("lightning_hpu.data.loader.data_rank_and_size", return_value=(rank, ranks)):
            loaded.append(list(make_loader()))
    return loaded


@seeded
@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(1, 3))
def test_chosen_buckets_pad_least(lengths, count):
    def padded(buckets):
        return sum(map(buckets.fit, lengths))

    chosen = LengthBuckets.from_lengths(lengths, count, multiple_of=4)
    rivals = [LengthBuckets(sizes) for sizes in itertools.combinations(range(4, 41, 4), count)]
    assert len(chosen.sizes) <= count
    assert padded(chosen) == min(padded(rival) for rival in rivals if rival.sizes[-1] >= max(lengths))


def test_padding_goes_to_the_bucket_and_never_truncates():
    buckets = LengthBuckets([2, 4])
    assert buckets.pad([[1], [], [1, 2, 3]], -1).tolist() == [[1, -1, -1, -1], [-1] * 4, [1, 2, 3, -1]]
    assert buckets.pad([[7]], left=True).tolist() == [[0, 7]]
    with pytest.raises(ValueError, match="5 exceeds the largest bucket"):
        buckets.pad([[0] * 5])


@seeded
@given(st.integers(0, 40), st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), st.sampled_from("msl"))
def test_every_sample_comes_once_in_full_batches_however_a_step_is_split(count, size, ranks, accumulate, kind):
    def make(size, accumulate):
        options = {"m": {"shuffle": True}, "s": {}, "l": {"shuffle": True, "lengths": [i % 7 for i in range(count)]}}
        dataset = Stream(range(count)) if kind == "s" else range(count)
        return StaticLoader(dataset, size, accumulate_grad_batches=accumulate, **options[kind])

    loaded = on_every_rank(ranks, lambda: make(size, accumulate))
    in_turn = [batch for turn in zip(*loaded, strict=True) for batch in turn]
    assert all(len(batch.data) == size and batch.weight.sum() == batch.size for batch in in_turn)
    real = [batch.without_filler(batch.data).tolist() for batch in in_turn]
    assert sorted(itertools.chain(*real)) == list(range(count))
    assert real == [batch.positions[batch.is_real].tolist() for batch in in_turn]

    parts = ranks * accumulate
    whole_steps = [batch.without_filler(batch.data).tolist() for batch in make(size * parts, 1)]
    assert [list(itertools.chain(*real[i : i + parts])) for i in range(0, len(real), parts)] == whole_steps


@pytest.mark.parametrize("dataset", [range(11), Stream(range(11))])
def test_workers_change_nothing(dataset):
    def load(workers):
        return [batch.data.tolist() for batch in StaticLoader(dataset, 4, num_workers=workers)]

    assert load(3) == load(0) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 10]]


class Filled(Regression):
    def __init__(self):
        super().__init__(mlp, lambda parameters: torch.optim.SGD(parameters, lr=0.1))

    def training_step(self, batch):
        self.losses.append(batch.positions.tolist())
        x, y = batch.data
        return batch.loss((self.net(x) - y).square().mean(1))

    def predict_step(self, batch):
        return batch.without_filler({"position": batch.positions, "output": self.net(batch.data[0])})


@pytest.mark.parametrize(("ranks", "wrap"), [(1, list), (2, Stream), (3, list)])
def test_filler_changes_neither_gradients_nor_predictions(ranks, wrap):
    def run():
        model, made = Filled(), trainer(accumulate_grad_batches=2, use_distributed_sampler=True)
        made.fit(model, StaticLoader(wrap(SAMPLES), 6 // ranks // 2 + (ranks == 2), accumulate_grad_batches=2))
        return model.state_dict(), made.predict(model, StaticLoader(wrap(SAMPLES), 4))

    results = fork_ranks(run, ranks=ranks, lazy=True)
    reference, (x, y) = Filled(), batches(1, size=11, of_rank=0)[0]
    optimizer, step = reference.configure_optimizers(), 8 if ranks == 2 else 6
    for batch in zip(x.split(step), y.split(step), strict=True):
        reference.loss(batch).backward()
        optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(results[0][0], reference.state_dict())
    predictions = [batch for _, of_rank in results for batch in of_rank]
    positions, outputs = (torch.cat([batch[key] for batch in predictions]) for key in ("position", "output"))
    torch.testing.assert_close(outputs[positions.argsort()], reference.net(x).detach())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_resumed_loader_goes_on_where_it_stopped(stream, stop):
    def run(resume_from=None):
        class Saving(Filled):
            def on_train_batch_end(self, *_):
                if self.global_step == stop:
                    self.trainer.save_checkpoint("stop.ckpt")

        model, data = Saving(), StaticLoader(Stream(SAMPLES) if stream else SAMPLES, 4, shuffle=not stream)
        trainer("cpu", max_epochs=3).fit(model, data, ckpt_path=resume_from)
        return model

    unbroken, resumed = run(), run("stop.ckpt")
    assert resumed.losses == unbroken.losses[stop:]
    assert (unbroken.losses[:3] == unbroken.losses[3:6]) == stream
    assert_same_weights(resumed, unbroken, atol=0)


def test_resuming_within_an_epoch_with_another_step_size_is_refused():
    loader = StaticLoader(range(11), 4)
    next(iter(loader))
    with pytest.raises(ValueError, match="skipped or repeated"):
        StaticLoader(range(11), 3).load_state_dict(loader.state_dict())
