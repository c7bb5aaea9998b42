import json
import re
import warnings
from pathlib import Path

import diffusers
import numpy as np
import pytest
from lightning.pytorch import Callback, Trainer, seed_everything
from PIL import Image

from lightning_hpu import emulator
from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.stable_diffusion import ImageWriter, StableDiffusionDataModule, StableDiffusionModule
from tests.processes import ROOT, fork_ranks
from tests.recipes.stable_diffusion.pipelines import BETAS, FAMILIES, reference, tiny, with_safety_checker
from tests.recipes.stable_diffusion.runs import QUIET, CountsPerBatch, command, on_card

PROMPTS, STEPS, SEED = ["a red cat", "a blue dog", "a cat"], 4, 7


def schedulers(own):
    """Every name on offer, and the scheduler that a user of Diffusers would make for it."""
    if isinstance(own, diffusers.FlowMatchEulerDiscreteScheduler):
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
        return {"flow_matching": own, "dpm_solver++": diffusers.DPMSolverMultistepScheduler(**flow)}
    return {
        "ddim": diffusers.DDIMScheduler.from_config(own.config, clip_sample=False),
        "ddpm": diffusers.DDPMScheduler.from_config(own.config, clip_sample=False),
        "pndm": diffusers.PNDMScheduler.from_config(own.config),
        "euler": diffusers.EulerDiscreteScheduler.from_config(own.config),
        "euler_ancestral": diffusers.EulerAncestralDiscreteScheduler.from_config(own.config),
        "dpm_solver++": diffusers.DPMSolverMultistepScheduler.from_config(own.config),
    }


def draw(trainer, model, prompts=PROMPTS, data=None, **options):
    seed_everything(SEED, verbose=False)
    module = StableDiffusionModule(str(model), num_inference_steps=STEPS, **options)
    batches = trainer.predict(module, datamodule=StableDiffusionDataModule(prompts=prompts, batch_size=2, **data or {}))
    return [result for batch in batches for result in batch.values()]


def assert_drawn_as_by(pipeline, results, tolerance=0.51, **options):
    """To within the rounding to bytes."""
    prompts, seeds = [result["prompt"] for result in results], range(SEED, SEED + len(results))
    expected = reference(pipeline, prompts, seeds, num_inference_steps=STEPS, **options) * 255
    assert np.abs(expected[0] - expected[1]).mean() > 10
    np.testing.assert_allclose([np.asarray(result["image"]) for result in results], expected, atol=tolerance)


def on_cpu(**options):
    return Trainer(accelerator="cpu", **QUIET, **options)


@pytest.mark.hpu
@pytest.mark.parametrize("family", FAMILIES)
def test_each_scheduler_gives_the_images_of_diffusers_without_compiling_or_waiting(saved, family, lazy):
    warnings.filterwarnings("error", message=".*HPU graph")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(saved(family))
    draw(on_card({"use_hpu_graphs": lazy}), saved(family))  # the check of the first attention cuts a lazy graph
    for name, scheduler in schedulers(pipeline.scheduler).items():
        pipeline.scheduler, counts = scheduler, CountsPerBatch()
        results = draw(on_card({"use_hpu_graphs": lazy}, callbacks=counts), saved(family), scheduler=name)
        assert_drawn_as_by(pipeline, results)
        short_last_batch = counts.batches[1]
        assert (short_last_batch.compilations, short_last_batch.host_syncs) == (0, 1), name  # fetching the pixels


@pytest.mark.hpu
@pytest.mark.parametrize("family", ["sdxl", "sd3"])
def test_a_compiled_denoiser_gives_the_same_images(saved, family):
    counts = CountsPerBatch()
    assert_drawn_as_by(tiny(family), draw(on_card({"torch_compile": True}, callbacks=counts), saved(family)))
    assert (counts.batches[1].compilations, counts.batches[1].host_syncs) == (0, 1)


@pytest.mark.hpu(lazy=True)
def test_more_steps_compile_nothing_more(saved):
    for _ in range(2):  # the check of the first attention cuts a graph
        draw(on_card({"use_hpu_graphs": True}), saved("sd"), scheduler="ddim")
    before, module = emulator.counts(), StableDiffusionModule(saved("sd"), scheduler="ddim", num_inference_steps=9)
    on_card({"use_hpu_graphs": True}).predict(module, StableDiffusionDataModule(prompt="a dog", batch_size=2))
    assert (emulator.counts() - before).compilations == 0


@pytest.mark.hpu(lazy=True)
@pytest.mark.parametrize(("family", "precision"), [("sdxl", "bf16-mixed"), ("sd3", "bf16-true"), ("sd", "16-mixed")])
def test_16_bits_draw_nearly_the_same(saved, family, precision):
    results = draw(on_card({"use_hpu_graphs": True}, precision=precision), saved(family), guidance_scale=2)
    assert_drawn_as_by(tiny(family), results, tolerance=20, guidance_scale=2)


@pytest.mark.parametrize("family", ["sd2", "sdxl", "sd3"])
@pytest.mark.parametrize(
    "options",
    [{"negative_prompt": "a dog", "height": 24, "width": 8}, {"guidance_scale": 1.0}],
    ids=["size", "unguided"],
)
def test_options_mean_what_they_do_in_diffusers(saved, family, options):
    results = draw(on_cpu(), saved(family), PROMPTS[:2], {"images_per_prompt": 2}, **options)
    assert [result["prompt"] for result in results] == [PROMPTS[0], PROMPTS[0], PROMPTS[1], PROMPTS[1]]
    negative = {"negative_prompt": ["a dog"] * 4} if "negative_prompt" in options else {}
    assert_drawn_as_by(tiny(family), results, **options | negative)


@pytest.mark.parametrize("change", ["no T5", "dynamic shift", "Heun"])
def test_checkpoints_with_other_parts(change):
    pipeline = tiny("sd" if change == "Heun" else "sd3")
    if change == "no T5":
        pipeline.register_modules(text_encoder_3=None, tokenizer_3=None)
    elif change == "dynamic shift":
        pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    else:
        pipeline.scheduler = diffusers.HeunDiscreteScheduler(**BETAS)
    pipeline.save_pretrained("model")
    assert_drawn_as_by(pipeline, draw(on_cpu(), "model"))


def test_what_the_pipeline_corrects_in_old_files_holds_for_every_scheduler():
    tiny("sd").save_pretrained("old")
    betas = {name: value for name, value in BETAS.items() if name != "steps_offset"}
    Path("old/scheduler/scheduler_config.json").write_text(json.dumps({"_class_name": "DDIMScheduler", **betas}))
    index = Path("old/model_index.json")
    index.write_text(index.read_text().replace("PNDMScheduler", "DDIMScheduler"))
    for name, kind in ((None, "DDIM"), ("ddim", "DDIM"), ("ddpm", "DDPM"), ("pndm", "PNDM")):
        scheduler = getattr(diffusers, f"{kind}Scheduler").from_pretrained("old", subfolder="scheduler")
        pipeline = diffusers.DiffusionPipeline.from_pretrained("old", scheduler=scheduler)
        assert pipeline.scheduler.config.steps_offset == 1
        assert_drawn_as_by(pipeline, draw(on_cpu(), "old", PROMPTS[:2], scheduler=name))
    config = Path("old/unet/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_diffusers_version": "0.6.0"}))
    assert StableDiffusionModule("old").size == StableDiffusionModule("old", from_scratch=True).size == (128, 128)
    assert StableDiffusionModule("old", from_scratch=True, config={"sample_size": 4}).size == (8, 8)


@pytest.mark.parametrize("name", ["flow_matching", "dpm_solver++"])
def test_another_scheduler_keeps_the_shift_of_a_flow(name):
    pipeline, dynamic = tiny("sd3"), {"use_dynamic_shifting": name == "dpm_solver++"}
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    euler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, max_shift=2.0, **dynamic)
    dpm = diffusers.DPMSolverMultistepScheduler.from_config(euler.config, **flow)
    dpm.register_to_config(shift=1.0)  # as if it had never been Euler's
    pipeline.scheduler, wanted = (dpm, euler) if name == "flow_matching" else (euler, dpm)
    pipeline.save_pretrained("model")
    pipeline.scheduler = wanted
    assert_drawn_as_by(pipeline, draw(on_cpu(), "model", PROMPTS[:2], scheduler=name))


@pytest.mark.hpu
@pytest.mark.parametrize("family", ["sd", *(pytest.param(f, marks=pytest.mark.exhaustive) for f in ("sdxl", "sd3"))])
def test_the_manuals_image_to_image_and_inpainting_give_on_a_card_what_they_give_on_the_cpu(family, lazy):
    tiny("sd3-16" if family == "sd3" else family).save_pretrained("runs/tuned/model")
    page = (ROOT / "docs/recipes/stable_diffusion.md").read_text().partition("## Image-to-image")[2]
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)).save("photo.png")
    Image.fromarray(np.tri(16, dtype=np.uint8) * 255).save("mask.png")
    images = {}
    for device in ("cpu", "hpu"):
        names = {}
        exec(code.replace('"hpu"', repr(device)).replace("steps=30", "steps=5"), names)
        assert {names[name].device.type for name in ("redraw", "inpaint")} == {device}
        images[device] = np.array([Image.open(f"{name}.png") for name in ("redrawn", "inpainted")], dtype=int)
    np.testing.assert_allclose(images["hpu"], images["cpu"], atol=1)
    assert np.abs(images["cpu"][0] - images["cpu"][1]).mean() > 1


@pytest.mark.hpu
def test_the_safety_checker_is_on_until_it_is_turned_off():
    with_safety_checker(tiny("sd"), threshold=-2).save_pretrained("strict")
    with_safety_checker(tiny("sd"), threshold=2).save_pretrained("lenient")
    flagged = draw(on_card({}), "strict")
    assert [(result["flagged"], np.asarray(result["image"]).max()) for result in flagged] == [(True, 0)] * 3
    assert_drawn_as_by(tiny("sd"), draw(on_card({}), "strict", safety_checker=False))
    assert_drawn_as_by(tiny("sd"), draw(on_card({}), "lenient"))


def images_in(folder):
    return np.array([np.asarray(Image.open(path)) for path in sorted(Path(folder, "images").iterdir())], dtype=int)


def test_a_file_of_prompts_gives_the_same_files_on_any_number_of_cards(saved):
    prompts = ["a red cat", "007", "NA", "ein Kätzchen, 猫", "../a dog", *(f"cat {n}" for n in range(8))]
    rows = [f"{prompt};{'a dog' * (number == 1)}" for number, prompt in enumerate(prompts)]
    Path("prompts.csv").write_text("\r\n".join(["Prompt;Negative", *rows]), encoding="utf-8-sig")
    words = ["predict", "--model.model_name_or_path", saved("sd"), "--model.num_inference_steps=2"]
    words += ["--model.scheduler=euler_ancestral", "--data.predict_file=prompts.csv", "--model.negative_prompt=red"]
    words += ["--data.negative_prompt_column=negative", "--seed_everything=5"]
    command(*words, "--output_dir=one", "--trainer.accelerator=cpu", "--data.batch_size=13")

    def on_two_cards():
        counts = CountsPerBatch()
        command(*words, "--output_dir=two", "--data.batch_size=2", *cards, callbacks=[counts])
        return [batch.compilations for batch in counts.batches[2:]]

    cards = ["--trainer.accelerator=hpu", "--trainer.devices=2"]
    assert fork_ranks(on_two_cards, ranks=2, lazy=True) == [[0, 0]] * 2
    np.testing.assert_allclose(images_in("two"), images_in("one"), atol=1)
    records = [json.loads(line) for line in Path("two/predictions.jsonl").read_text().splitlines()]
    assert [record["prompt"] for record in records] == prompts
    assert [record["negative_prompt"] for record in records[:3]] == ["red", "a dog", "red"]
    for position, record in enumerate(records):
        text = Image.open(Path("two", record["prediction"])).text
        assert (text["prompt"], text["seed"]) == (prompts[position], str(5 + position))
    assert Image.open("two/contact_sheet.png").size == (4 * 52 + 4,) * 2
    metrics = json.loads(Path("two/metrics.json").read_text())
    assert metrics["seconds_per_image"] == 1 / metrics["samples_per_second"]
    assert "seconds_per_image" not in json.loads(Path("one/metrics.json").read_text())  # it ended within the warm-up


@pytest.mark.parametrize("prompt", ["007", "a cat: red", "[a] cat, {blue}", "[cat]", "a cat # red"])
def test_a_prompt_on_the_command_line_stays_text(saved, prompt):
    words = ["--model.model_name_or_path", saved("sd"), "--model.num_inference_steps=2", "--data.batch_size=1"]
    words += ["--data.prompt", prompt, "--data.prompts", json.dumps([prompt]), "--model.negative_prompt", prompt]
    command("predict", *words, "--output_dir=out")
    texts = [Image.open(path).text for path in Path("out/images").iterdir()]
    assert [(text["prompt"], text["negative_prompt"]) for text in texts] == [(prompt, prompt)] * 2


class Interrupt(Callback):
    def on_predict_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 1:
            raise InterruptedError


def test_an_interrupted_run_keeps_its_images_and_draws_only_the_rest(saved):
    whole = draw(on_cpu(callbacks=ImageWriter("out")), saved("sd"), PROMPTS * 2)
    with pytest.raises(InterruptedError):
        draw(on_cpu(callbacks=[ImageWriter("out"), Interrupt()]), saved("sd"))
    assert len(images_in("out")) == 2
    assert len(draw(on_cpu(callbacks=ImageWriter("out", resume=True)), saved("sd"))) == 1
    np.testing.assert_allclose(images_in("out"), [np.asarray(result["image"]) for result in whole[:3]], atol=1)
    assert len(Path("out/predictions.jsonl").read_text().splitlines()) == 3


def test_truncated_prompts_are_counted(saved):
    with pytest.warns(UserWarning, match="reads 12 tokens, so it misses the end of 1 of"):
        draw(on_cpu(), saved("sd"), ["cat " * 10, "cat " * 11])


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("sd3", {"scheduler": "ddim"}, "Choose one of flow_matching, dpm_solver"),
        ("sd", {"scheduler": "flow_matching"}, "cannot drive a StableDiffusionPipeline"),
        ("sd3", {"height": 18}, "multiples of 4"),
        ("sd", {"variant": "fp61"}, "--model.variant fp61"),
        ("sd", {"width": 0}, "above 0"),
        ("sd/model_index.json", {}, "from_single_file"),
        ("sd", {"from_scratch": True, "config": {"depth": 3}}, "does not have"),
    ],
)
def test_what_cannot_be_drawn_is_refused(saved, family, options, message):
    with pytest.raises(RecipeError, match=message):
        draw(on_cpu(), saved(family), **options)


def test_another_kind_of_pipeline_is_refused_before_its_weights_load():
    Path("model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    with pytest.raises(RecipeError, match="is a FluxPipeline"):
        draw(on_cpu(), ".")
