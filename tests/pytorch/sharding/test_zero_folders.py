"""DeepSpeed's folders run no code, and the tools of DeepSpeed and Lightning find all weights in them."""

import collections
import os
import pickle
import runpy
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

from lightning_hpu._core.parallel.zero import pickles, weights
from lightning_hpu.pytorch.strategies import HPUDeepSpeedStrategy
from lightning_hpu.utilities import gather_state_dict
from tests.models import batches, loader, mlp, train_in_plain_pytorch
from tests.processes import fork_ranks
from tests.pytorch.sharding.models import Model, assert_weights, run, sgd


class Partly(Model):
    """One layer is frozen, and one is trained but not in the optimizer."""

    def __init__(self, blank=False):
        super().__init__()
        self.net.blocks[0].up.requires_grad_(False)
        for tensor in self.state_dict().values() if blank else ():
            tensor.fill_(3)

    def configure_optimizers(self):
        return sgd([p for name, p in self.named_parameters() if "1.down" not in name])


class Marking:
    def __reduce__(self):
        return os.makedirs, ("was_run", 0o777, True)


def strategy(stage):
    return HPUDeepSpeedStrategy(stage=stage, sub_group_size=50)


def test_every_reader_finds_all_weights(lazy, tmp_path):
    def train():
        twice = train_in_plain_pytorch(Partly(), 2, count=2)
        for stage in (1, 2, 3):
            runner = run(strategy(stage), "fit", Partly(), loader(batches(2)))
            runner.save_checkpoint(folder := tmp_path / str(stage))
            assert_weights(run(strategy(stage), "fit", Partly(blank=True), loader(), ckpt_path=folder), twice)

    def read():
        expected = dict(train_in_plain_pytorch(Partly(), 2, count=2).state_dict())
        for stage in "123":
            folder = tmp_path / stage
            with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):  # Lightning 2.5's tool needs it
                convert_zero_checkpoint_to_fp32_state_dict(folder, file := tmp_path / f"{stage}.ckpt")
            sys.argv = ["zero_to_fp32.py", str(folder), str(tmp_path / "script")]
            runpy.run_path(str(folder / weights.MARKER), run_name="__main__")
            for found in (
                Partly.load_from_checkpoint(folder, blank=True).state_dict(),
                Partly.load_from_checkpoint(file, blank=True).state_dict(),
                torch.load(tmp_path / "script" / "pytorch_model.bin"),
            ):
                torch.testing.assert_close(dict(found), expected)

    fork_ranks(train, ranks=2, lazy=lazy)
    fork_ranks(read, cards=0)


@pytest.mark.hpu
def test_no_file_of_a_folder_runs_code_unless_it_is_trusted(tmp_path, monkeypatch):
    def resume():
        run(strategy(3), "fit", Partly(), loader(), ckpt_path=folder)

    readers = (
        resume,
        lambda: run(strategy(2), "validate", Partly(), loader(batches(1)), ckpt_path=folder),
        lambda: Partly.load_from_checkpoint(folder),
    )
    run(strategy(3), "fit", Partly(), loader(batches(1))).save_checkpoint(folder := tmp_path / "folder")
    files = sorted(folder.rglob("*.pt"))
    assert len(files) == 2
    for file, protocol in zip(files, (2, 4), strict=True):  # the bridge's `torch.save` writes the latter
        stored = torch.load(file, weights_only=False)
        torch.save(stored | {"note": Marking()}, file, pickle_protocol=protocol)
        for reader in (*readers, lambda: weights.read(folder, lazily=False, weights_only=True)):
            with pytest.raises(pickle.UnpicklingError, match=rf"{file.name}.*weights_only=False"):
                reader()
        assert not os.path.exists("was_run")
        weights.read(folder, lazily=False, weights_only=False)
        os.rmdir("was_run")
        with monkeypatch.context() as patch:
            patch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
            resume()
        os.rmdir("was_run")
        torch.save(stored, file, pickle_protocol=4)
    for reader in readers:
        reader()
    files[1].unlink()
    with pytest.raises(FileNotFoundError, match="optim_states"):
        Partly.load_from_checkpoint(folder)


@pytest.mark.hpu
def test_pytorchs_adam_resumes_the_state_of_deepspeeds_own(tmp_path):
    """Release 0.1.0 gave a config the latter. A layer without gradients makes ZeRO step parts of a partition."""

    def make_net():
        net = mlp()
        net[0].unused = torch.nn.Linear(2, 2)
        net.gain = torch.nn.Parameter(torch.tensor(1.0))
        net.register_forward_hook(lambda module, _, output: output * module.gain)
        return net

    def fit(stage, options, **more):
        optimizer = {"type": "AdamW", "params": {"lr": 0.05, "weight_decay": 0.1, **options}}
        strategy = HPUDeepSpeedStrategy(config={"optimizer": optimizer, "zero_optimization": {"stage": stage}})
        return run(strategy, "fit", Model(make_net=make_net), loader(batches(2)), **more)

    for stage in (0, 2, 3):
        earlier = fit(stage, {"torch_adam": False})
        assert type(earlier.strategy.deepspeed_engine.basic_optimizer).__name__ == "FusedAdam"
        earlier.save_checkpoint(tmp_path / "run")
        runs = fit(stage, {}, max_epochs=2, ckpt_path=tmp_path / "run"), fit(stage, {}, max_epochs=2)
        torch.testing.assert_close(*(gather_state_dict(one.lightning_module) for one in runs), atol=2e-4, rtol=0)


@pytest.mark.hpu
def test_each_of_deepspeeds_optimizers_resumes_untrusted(tmp_path):
    own = {"optimizer": {"type": "AdamW", "params": {"lr": 0.05}}}
    scaled = {"fp16": {"initial_scale_power": 4}}
    for config, precision in (
        (scaled, "16-mixed"),
        (scaled | own, "16-mixed"),
        (scaled | {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}, "16-mixed"),
        ({"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}}, "bf16-mixed"),
    ):

        def fit(config=config, precision=precision, **options):
            data = loader(batches(1))
            return run(HPUDeepSpeedStrategy(config=config), "fit", Model(), data, precision=precision, **options)

        fit().save_checkpoint(tmp_path / "run")
        resumed, unbroken = fit(max_epochs=2, ckpt_path=tmp_path / "run"), fit(max_epochs=2)
        torch.testing.assert_close(*(gather_state_dict(runner.lightning_module) for runner in (resumed, unbroken)))


TEXTS = st.sampled_from(["", "a", "collections", "größe\n", "long" * 70])
LEAVES = st.none() | st.integers() | st.floats(allow_nan=False) | TEXTS | st.just(int)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(TEXTS, inner).map(collections.OrderedDict)
    ),
)


@given(VALUES)
@settings(max_examples=50, derandomize=True, deadline=None)
def test_a_pickle_keeps_its_value_in_the_older_protocol(value):
    rewritten = pickles.as_protocol_2(pickle.dumps([value, value], 4))
    first, second = pickle.loads(rewritten)
    assert first == second == value
    assert first is second or not isinstance(value, list | dict)
