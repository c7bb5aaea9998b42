import pytest
import torch
from lightning.fabric import Fabric

from lightning_hpu.data import StaticLoader
from lightning_hpu.fabric import HPUDDPStrategy, HPUFastDDPStrategy, HPUFSDPStrategy
from tests.fabric.loops import assert_weights, fabric, model_and_optimizer, reference, tied, train
from tests.models import batches
from tests.processes import fork_ranks


def sharded():
    return HPUFSDPStrategy(state_dict_type="sharded")


@pytest.mark.hpu(ranks=2)
def test_a_resumed_run_ends_where_an_unbroken_one_does(lazy):
    expected, _ = reference(2, tied)
    for strategy in (HPUDDPStrategy, HPUFastDDPStrategy, *(() if lazy else (HPUFSDPStrategy, sharded))):
        run, path = fabric(strategy()), strategy.__name__
        model, optimizer = run.setup(*model_and_optimizer(tied))
        train(run, model, optimizer, batches()[:3])
        run.save(path, {"model": model, "optimizer": optimizer, "step": 3, "note": "kept"})

        run = fabric(strategy())
        model, optimizer = run.setup(*model_and_optimizer(tied, seed=1))
        state = {"model": model, "optimizer": optimizer, "step": 0}
        assert run.load(path, state) == {"note": "kept"}
        train(run, model, optimizer, batches()[state["step"] :])
        assert_weights(model, expected)


@pytest.mark.parametrize(("strategy", "lazy"), [("fast_ddp", True), ("fsdp", False)])
def test_a_file_opens_in_plain_pytorch_with_its_ties(strategy, lazy):
    def save():
        run = fabric(strategy)
        model, optimizer = run.setup(*model_and_optimizer(tied))
        train(run, model, optimizer)
        run.save("all.ckpt", {"model": model, "optimizer": optimizer})
        run.save("biases.ckpt", {"model": model}, filter={"model": lambda name, _: "bias" in name})
        if run.is_global_zero:
            torch.serialization.save(reference(1, tied)[0].state_dict(), "raw.pt")
        run.barrier()
        run.load_raw("raw.pt", model)
        assert_weights(model, reference(1, tied)[0])

    fork_ranks(save, ranks=2, lazy=lazy)
    saved = torch.load("all.ckpt", weights_only=True)
    net, optimizer = model_and_optimizer(tied)
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_weights(net, reference(2, tied)[0])
    assert saved["model"]["0.weight"].data_ptr() == saved["model"]["2.weight"].data_ptr()
    assert list(torch.load("biases.ckpt")["model"]) == ["0.bias", "2.bias"]


def test_a_folder_loads_on_another_number_of_cards_and_only_into_a_model():
    def save():
        run = fabric(sharded())
        model, optimizer = run.setup(*model_and_optimizer())
        train(run, model, optimizer)
        run.save("folder", {"model": model, "optimizer": optimizer, "step": 6})

    def load():
        run = fabric(sharded())
        model = run.setup(model_and_optimizer(seed=1)[0])
        assert run.load("folder", {"model": model}) == {"step": 6}
        assert_weights(model, reference(2)[0])
        with pytest.raises(ValueError, match="loads only into the model"):
            run.load("folder")

    fork_ranks(save, ranks=2)
    fork_ranks(load)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(10))


def positions(batch):
    return batch.positions[: batch.size].tolist()


@pytest.mark.hpu(ranks=2)
def test_a_static_loader_gives_each_sample_once_in_a_new_order(lazy):
    run = fabric()
    loader = run.setup_dataloaders(StaticLoader(torch.arange(11), 2, shuffle=True))
    assert next(iter(loader)).data.device.type == "hpu" and len(loader) == 3
    first, second = (run.all_gather(torch.cat([batch.positions for batch in loader])).flatten().tolist() for _ in "12")
    assert first != second and sorted(first) == sorted(second) == [-1, *range(11)]


@pytest.mark.parametrize(
    "make_loader", [lambda: StaticLoader(torch.arange(10), 4, shuffle=True), lambda: StaticLoader(Stream(), 4)]
)
def test_a_static_loader_resumes_wherever_it_was_saved(make_loader):
    run = Fabric(accelerator="cpu")
    loader, epochs, saves = run.setup_dataloaders(make_loader()), [], {}
    for epoch in range(3):
        epochs.append([])
        for batch in loader:
            epochs[-1].append(positions(batch))
            saves[epoch, len(epochs[-1])] = f"{len(saves)}.ckpt"
            run.save(saves[epoch, len(epochs[-1])], {"loader": loader})
        saves[epoch + 1, 0] = f"{len(saves)}.ckpt"
        run.save(saves[epoch + 1, 0], {"loader": loader})
    for (epoch, done), path in list(saves.items())[:-1]:
        loader = run.setup_dataloaders(make_loader())
        run.load(path, {"loader": loader})
        assert [list(map(positions, loader)) for _ in range(epoch, 3)] == [epochs[epoch][done:], *epochs[epoch + 1 :]]
