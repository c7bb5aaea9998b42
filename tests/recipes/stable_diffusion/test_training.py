import json
import warnings
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from lightning.pytorch import Callback, Trainer, seed_everything
from packaging.version import Version
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.stable_diffusion import StableDiffusionDataModule, StableDiffusionModule
from tests.processes import fork_ranks
from tests.recipes.stable_diffusion.pipelines import FAMILIES, reference, tiny
from tests.recipes.stable_diffusion.runs import QUIET, CountsPerBatch, command, on_card
from tests.recipes.test_best_model import STOPPING

CACHES = {"cache_latents": True, "cache_text": True}


class WithSGD(StableDiffusionModule):
    """Adam would blow the rounding of gradients that are zero up to full steps."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def fit(trainer, model, album, data, kind=WithSGD, **options):
    seed_everything(0, verbose=False)
    module = kind(model, num_inference_steps=2, **options)
    files = {"train_file": str(album), "validation_file": str(album)}
    trainer.fit(module, StableDiffusionDataModule(**files, caption_dropout=0.3, **data))
    return module.model.state_dict(), trainer.callback_metrics.get("val_loss")


@pytest.mark.parametrize(("family", "lazy"), [("sdxl", True), ("sd3", False)])
def test_caches_batches_cards_and_checkpointing_change_no_result(saved, album, family, lazy):
    run = {"max_epochs": 2, "check_val_every_n_epoch": 2, "num_sanity_val_steps": 0, **QUIET}
    expected = fit(Trainer(accelerator="cpu", **run), saved(family), album, {"batch_size": 4})

    def spread():
        trainer = Trainer(accelerator="hpu", devices=2, strategy="hpu_fast_ddp", accumulate_grad_batches=2, **run)
        return fit(trainer, saved(family), album, {"batch_size": 1, **CACHES}, gradient_checkpointing=True)

    for result in fork_ranks(spread, ranks=2, lazy=lazy):
        torch.testing.assert_close(result, expected)
    start = tiny(family).components["unet" if family == "sdxl" else "transformer"].state_dict()
    assert max((expected[0][name] - start[name]).abs().max() for name in start) > 0.01
    assert not list(Path().glob("cache-*"))


def test_a_step_of_sd3_sends_only_its_gradients(saved, album):
    def collectives():
        counts, run = CountsPerBatch(), {"max_epochs": 1, "limit_val_batches": 0, **QUIET}
        fit(Trainer(accelerator="hpu", devices=2, callbacks=counts, **run), saved("sd3"), album, {"batch_size": 1})
        return [batch.collectives for batch in counts.batches[1:3]]

    assert fork_ranks(collectives, ranks=2, lazy=True) == [[1, 1], [1, 1]]


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("family", "data", "options"),
    [
        ("sd", {"random_crop": True}, {"gradient_checkpointing": True}),
        ("sdxl", {}, {"lora_rank": 2}),
        ("sd3", CACHES, {}),
    ],
)
def test_training_neither_compiles_nor_waits_after_the_warm_up(saved, album, family, data, options, lazy):
    graphs = lazy and "gradient_checkpointing" not in options
    warnings.filterwarnings("error", message=".*HPU graph")
    counts, switches = CountsPerBatch(), {"use_hpu_graphs": graphs, "use_fused_adam": True}
    trainer = on_card(switches, max_epochs=2, limit_val_batches=0, precision="bf16-mixed", callbacks=counts)
    weights, _ = fit(trainer, saved(family), album, {"batch_size": 2, **data}, StableDiffusionModule, **options)
    steady = counts.batches[3:]  # from the first short batch on
    assert [(batch.compilations, batch.host_syncs) for batch in steady] == [(0, 0)] * 5
    assert all(weight.isfinite().all() for weight in weights.values())


def train(model, album, *words, **options):
    given = ["--model.model_name_or_path", model, "--data.train_file", album, "--data.batch_size=2"]
    given += ["--model.num_inference_steps=2", "--model.learning_rate=0.01", "--trainer.max_steps=5"]
    return command("fit", *given, *words, **options)


def predicted(*words):
    command(
        "predict",
        *words,
        "--data.prompt=a cat",
        "--model.num_inference_steps=2",
        "--data.batch_size=1",
        "--output_dir=drawn",
        "--overwrite",
    )
    return np.asarray(Image.open("drawn/images/000000.png"))


def by_diffusers(pipeline):
    return reference(pipeline, ["a cat"], [42], num_inference_steps=2)[0] * 255


@pytest.mark.parametrize(("way", "family"), [("full", "sdxl"), *(("lora", family) for family in FAMILIES)])
def test_the_export_loads_in_diffusers_and_draws_what_the_trained_model_draws(saved, album, family, way):
    lora = ["--model.lora_rank=2", "--model.lora_alpha=20"] * (way == "lora")
    card = ["--trainer.accelerator=hpu", "--trainer.max_steps=2", "--data.cache_text=true"]
    fork_ranks(lambda: train(saved(family), album, "--output_dir=run", *lora, *card) and None, lazy=True)
    if way == "lora":
        pipeline = tiny(family)
        pipeline.load_lora_weights("run/model")
        merged = predicted("--model.model_name_or_path", saved(family), "--model.lora_weights=run/model")
        np.testing.assert_allclose(merged, by_diffusers(pipeline), atol=0.6)
        assert all("lora_" in name for name in torch.load("run/checkpoints/last.ckpt")["state_dict"])
        with pytest.raises(RecipeError, match=r"Pass it as `--model\.lora_weights`"):
            predicted("--model.model_name_or_path=run/model")
    else:
        pipeline = DiffusionPipeline.from_pretrained("run/model")
    trained = predicted("--ckpt_path=run/checkpoints/last.ckpt")
    np.testing.assert_allclose(trained, by_diffusers(pipeline), atol=0.6)
    assert np.abs(trained - by_diffusers(tiny(family))).max() > 2


@pytest.mark.hpu
@pytest.mark.skipif(Version(lightning.__version__) < Version("2.6"), reason="WeightAveraging came with Lightning 2.6")
@pytest.mark.parametrize(
    ("lora", "averaged"),
    [
        pytest.param(True, False, marks=pytest.mark.exhaustive),
        (True, True),
        pytest.param(False, True, marks=pytest.mark.exhaustive),
    ],
)
def test_the_export_is_the_model_that_was_validated_at_the_best_step(saved, album, lora, averaged):
    words = ["--trainer.callbacks+=WeightAveraging"] * averaged
    words += [*STOPPING, "--trainer.callbacks+=tests.recipes.test_best_model.Judge", "--data.cache_text=true"]
    words += ["--model.lora_rank=2"] * lora + ["--trainer.accelerator=hpu", "--trainer.val_check_interval=1"]
    train(saved("sd"), album, *words, "--trainer.max_steps=3", "--trainer.num_sanity_val_steps=0", "--output_dir=run")
    best, last = (torch.load(f"weights-{step}.pt") for step in (2, 3))
    if lora:
        file = load_file("run/model/pytorch_lora_weights.safetensors")
        exported = {name.removeprefix("unet.").replace(".weight", ".default.weight"): file[name] for name in file}
    else:
        exported = DiffusionPipeline.from_pretrained("run/model").unet.state_dict()
    torch.testing.assert_close(exported, {name: best[name] for name in exported}, rtol=0, atol=0)
    assert any(not torch.equal(best[name], last[name]) for name in exported)
    if lora and averaged:
        stored = torch.load("run/checkpoints/last.ckpt")
        assert all("lora_" in name for name in (*stored["state_dict"], *stored["current_model_state"]))
        assert command("fit", "--output_dir=run", "--resume", "--trainer.max_steps=4").trainer.global_step == 4


class Crash(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 4:
            raise InterruptedError


@pytest.mark.parametrize("way", ["--model.from_scratch=true", "--model.lora_rank=2"])
def test_a_run_resumed_within_an_epoch_reaches_the_same_weights(saved, album, way):
    words = [
        way,
        "--data.random_flip=true",
        "--data.caption_dropout=0.3",
        "--save_every_n_steps=2",
        "--data.hold_out=0",
    ]
    words += ["--data.batch_size=3", "--model.lr_schedule=linear"]
    unbroken = train(saved("sd"), album, *words, "--output_dir=whole").model.state_dict()
    with pytest.raises(InterruptedError):
        train(saved("sd"), album, *words, "--output_dir=run", callbacks=[Crash()])
    resumed = command("fit", "--output_dir=run", "--resume").model.state_dict()
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_a_random_start_takes_the_changed_architecture_and_logs_samples(saved, album):
    words = ["--model.from_scratch=true", '--model.config={"num_layers": 1}', '--model.sample_prompts=["a", "cat"]']
    train(saved("sd3"), album, *words, "--trainer.max_steps=4", "--output_dir=run")
    exported, start = DiffusionPipeline.from_pretrained("run/model"), tiny("sd3")
    assert len(exported.transformer.transformer_blocks) == 1
    for part in ("vae", "text_encoder", "text_encoder_3"):
        torch.testing.assert_close(exported.components[part].state_dict(), start.components[part].state_dict())
    assert [path.name for path in sorted(Path("run/samples").iterdir())] == ["step-0000003.png", "step-0000004.png"]
    events = EventAccumulator("run/logs/tensorboard/version_0").Reload()
    assert [event.step for event in events.Images("samples")] == [3, 4]
    command("validate", "--model.model_name_or_path=run/model", "--data.train_file", album, "--output_dir=again")
    first, again = (json.loads(Path(folder, "metrics.json").read_text()) for folder in ("run", "again"))
    assert again["val_loss"] == pytest.approx(first["val_loss"], rel=1e-5)
