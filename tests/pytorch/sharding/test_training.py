from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from lightning_hpu import GaudiConfig
from lightning_hpu.pytorch.strategies import HPUDeepSpeedStrategy, HPUFSDPStrategy
from lightning_hpu.utilities import gather_state_dict
from tests.models import batches, loader, rank, train_in_plain_pytorch
from tests.pytorch.sharding.models import Block, Model, assert_weights, run, sgd

ZERO = [f"hpu_deepspeed_stage_{stage}" for stage in ("1", "2", "2_offload", "3", "3_offload")]


class Recording(Model):
    """Keeps this rank's losses of the plain loop."""

    def loss(self, batch, batch_idx=0, of_rank=0):
        loss = super().loss(batch)
        if of_rank == rank():
            self.losses.append(loss.detach())
        return loss


def assert_trains_like_plain_pytorch(strategy, optimizer=None, atol=1e-5, accumulate=1, clip=None, **options):
    expected = train_in_plain_pytorch(Recording(optimizer), 2, accumulate, clip, count=5)
    model = Model(optimizer)
    options |= {"accumulate_grad_batches": accumulate, "gradient_clip_val": clip}
    runner = run(strategy, "fit", model, loader(batches(5)), **options)
    losses = torch.stack(model.losses).float().cpu()
    torch.testing.assert_close(losses, torch.stack(expected.losses), atol=atol, rtol=atol)
    assert_weights(runner, expected, atol)
    return runner


@pytest.mark.hpu(ranks=2)
def test_zero_gives_the_losses_of_plain_pytorch(lazy):
    for strategy in ZERO:
        assert_trains_like_plain_pytorch(strategy, sgd, accumulate=2, clip=0.9)  # the last batch is a step of its own
    for strategy in ZERO[lazy::2]:
        assert_trains_like_plain_pytorch(strategy, sgd, atol=0.03, precision="bf16-mixed")
    assert_trains_like_plain_pytorch(ZERO[3], sgd, atol=0.03, precision="bf16-true")
    assert_trains_like_plain_pytorch(HPUDeepSpeedStrategy(initial_scale_power=4), sgd, atol=0.01, precision="16-mixed")


@pytest.mark.hpu(ranks=2)
def test_fsdp_gives_the_losses_of_plain_pytorch():
    for options in (
        {},
        {"cpu_offload": True},
        {"sharding_strategy": "SHARD_GRAD_OP", "auto_wrap_policy": {nn.Linear}},
        {"sharding_strategy": "HYBRID_SHARD", "activation_checkpointing_policy": {Block}},
    ):
        assert_trains_like_plain_pytorch(HPUFSDPStrategy(**options), sgd, accumulate=2, clip=0.9)
    for precision in ("bf16-mixed", "bf16-true"):
        runner = assert_trains_like_plain_pytorch("fsdp", sgd, atol=0.03, precision=precision)
        kept = torch.float32 if precision == "bf16-mixed" else torch.bfloat16
        assert {parameter.dtype for parameter in runner.lightning_module.parameters()} == {kept}


@pytest.mark.hpu(ranks=2)
def test_switches_that_combine_with_zero_change_no_result(lazy):
    speed_up = {"use_hpu_graphs": True, "pipelining_fwd_bwd": True} if lazy else {"torch_compile": True}
    config = GaudiConfig(use_fused_adam=True, non_blocking_data_copy=True, **speed_up)
    assert_trains_like_plain_pytorch(HPUDeepSpeedStrategy(gaudi_config=config), atol=2e-4, accumulate=2)
    fused = GaudiConfig(use_fused_adam=True)
    assert_trains_like_plain_pytorch(HPUDeepSpeedStrategy(stage=3, gaudi_config=fused), atol=2e-4)


@pytest.mark.hpu(ranks=2)
def test_fsdp_with_torch_compile():
    assert_trains_like_plain_pytorch(HPUFSDPStrategy(gaudi_config=GaudiConfig(torch_compile=True)))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


@pytest.mark.hpu(ranks=2)
def test_a_config_of_transformers_users_with_an_optimizer_of_its_own(lazy, tmp_path):
    path = tmp_path / f"{rank()}.json"
    text = """{"train_batch_size": "auto", "gradient_accumulation_steps": "auto", "bf16": {"enabled": "auto"},
      "gradient_clipping": 0.9, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000},
      "optimizer": {"type": "AdamW", "params": {"lr": 0.05, "weight_decay": 0.1}}}"""
    path.write_text(text, encoding="utf-8-sig")
    runner = run(HPUDeepSpeedStrategy(config=path), "fit", Model(), loader(), accumulate_grad_batches=2)
    assert_weights(runner, train_in_plain_pytorch(Model(), 2, accumulate=2, clip=0.9), atol=2e-4)
    assert len(runner.predict(runner.lightning_module, loader())) == 6


@pytest.mark.hpu(ranks=2)
def test_the_adam_of_a_config_is_pytorchs(lazy):
    """A large `eps` shows where it is added."""
    for kind, options, plain in (
        ("AdamW", {"bias_correction": True}, partial(torch.optim.AdamW, weight_decay=0)),
        ("adam", {"weight_decay": 0.5, "adam_w_mode": False}, partial(torch.optim.Adam, weight_decay=0.5)),
    ):
        optimizer = {"type": kind, "params": {"lr": 0.05, "eps": 0.01, **options}}
        strategy = HPUDeepSpeedStrategy(config={"optimizer": optimizer, "zero_optimization": {"stage": 2}})
        expected = train_in_plain_pytorch(Model(partial(plain, lr=0.05, eps=0.01)), 2)
        assert_weights(run(strategy, "fit", Model(), loader()), expected)


@pytest.mark.hpu(ranks=2)
def test_zero_3_initialises_a_model_of_transformers_as_transformers_does(lazy):
    from transformers import BertConfig, BertForMaskedLM

    class Fresh(Model):
        def configure_model(self):
            sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
            self.bert = BertForMaskedLM(BertConfig(vocab_size=64, initializer_range=0.5, **sizes))

    runner = run(HPUDeepSpeedStrategy(stage=3), "validate", Fresh(), loader())
    weights = gather_state_dict(runner.lightning_module.bert)
    if runner.is_global_zero:
        words = weights["bert.embeddings.word_embeddings.weight"]
        assert not words[0].any() and not weights["bert.encoder.layer.0.output.dense.bias"].any()
        for drawn in (words, weights["bert.encoder.layer.0.output.dense.weight"]):
            assert drawn.std().item() == pytest.approx(0.5, rel=0.1)
    assert "_init_weights" not in vars(runner.lightning_module.bert)


class Manual(Model):
    def __init__(self):
        super().__init__(sgd)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        with torch.no_grad():
            self.losses.append(self.loss(batch))


class Sampling(Callback):
    def on_train_epoch_end(self, trainer, module):
        with torch.no_grad():
            self.output = module.net(batches(of_rank=0)[0][0].to(module.device)).cpu()


@pytest.mark.hpu(ranks=2)
def test_manual_optimization_and_calls_between_steps():
    expected = train_in_plain_pytorch(Model(sgd), 2)
    for strategy in ("hpu_fsdp", ZERO[1], ZERO[3]):
        model, sampling = Manual(), Sampling()
        assert_weights(run(strategy, "fit", model, loader(), callbacks=[sampling]), expected)
        torch.testing.assert_close(model.losses[-1].cpu(), expected.loss(batches()[-1]).detach())
        torch.testing.assert_close(sampling.output, expected.net(batches(of_rank=0)[0][0]).detach())


@pytest.mark.hpu(ranks=2)
def test_one_model_through_several_trainers_keeps_its_hooks():
    expected = train_in_plain_pytorch(train_in_plain_pytorch(Model(sgd), 2), 2)
    for strategy in ("hpu_fsdp", ZERO[1], ZERO[3]):
        model, calls = Model(sgd), []
        model.net.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        run(strategy, "validate", model, loader())
        run(strategy, "fit", model, loader())
        assert_weights(run(strategy, "fit", model, loader(), loader(), num_sanity_val_steps=1), expected)
        outputs = run(strategy, "predict", model, loader()).result
        torch.testing.assert_close(outputs[0], expected.net(batches()[0][0]).detach(), check_device=False)
        assert len(calls) == 5 * 6 + 1


@pytest.mark.hpu(ranks=2)
def test_fsdp_takes_ranks_that_start_apart_batch_norm_meta_weights_and_parts_sharded_by_hand():
    class Apart(Model):
        def configure_model(self):
            nn.init.constant_(self.net.first.bias, 7) if rank() else None
            torch.distributed.fsdp.fully_shard(self.net.blocks[0], mesh=self.device_mesh)

    assert_weights(run("hpu_fsdp", "fit", Apart(sgd), loader()), train_in_plain_pytorch(Model(sgd), 2))

    def normalised():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))

    same_data = loader(batches(of_rank=0))
    runner = run("hpu_fsdp", "fit", Model(sgd, normalised), same_data, precision="bf16-mixed")
    assert_weights(runner, train_in_plain_pytorch(Model(sgd, normalised)), atol=0.03)

    with torch.device("meta"):
        empty = Model(sgd, normalised)
    torch.manual_seed(0)
    assert_weights(run("hpu_fsdp", "fit", empty, same_data), train_in_plain_pytorch(Model(sgd, normalised)))


@pytest.mark.hpu(ranks=2)
def test_fsdp_gives_torchs_own_stream_no_event_of_the_bridge(monkeypatch):
    """Validation and frozen layers leave a prefetch unused, and an older bridge's events are no `torch.Event`s."""

    class OlderEvent:
        pass

    class OwnStream:
        def wait_event(self, event):
            raise AssertionError(f"torch.Stream would misread {event}")

    def make():
        model = Model(sgd)
        model.net.blocks[0].requires_grad_(False)
        return model

    monkeypatch.setattr(torch.hpu.Stream, "record_event", lambda *_: OlderEvent())
    monkeypatch.setattr(torch.accelerator, "current_stream", OwnStream)
    runner = run("hpu_fsdp", "fit", make(), loader(), loader(), val_check_interval=2)
    assert_weights(runner, train_in_plain_pytorch(make(), 2))
