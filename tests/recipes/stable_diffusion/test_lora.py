"""LoRAs as people have them, against the unmerged adapters of Diffusers and PEFT."""

import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.stable_diffusion import StableDiffusionModule
from tests.recipes.stable_diffusion.pipelines import FAMILIES, reference, tiny
from tests.recipes.stable_diffusion.runs import command
from tests.recipes.stable_diffusion.test_generation import assert_drawn_as_by, draw, on_cpu
from tests.recipes.stable_diffusion.test_training import by_diffusers, train

TARGETS = {"unet": ["to_q", "to_v", "conv1"], "transformer": ["to_q", "to_v", "proj_out"]}
FILE = "pytorch_lora_weights.safetensors"


def adapt(pipeline, part, kind=peft.LoraConfig, seed=0, **settings):
    """Give a part of the pipeline an adapter that looks trained."""
    torch.manual_seed(seed)
    settings = {"r": 2, "target_modules": TARGETS.get(part, ["q_proj", "v_proj", "fc1"]), **settings}
    model = peft.get_peft_model(pipeline.components[part], kind(**settings)).eval()
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.2 * torch.randn_like(weight)
    return model


def save_by_diffusers(family, folder, parts, seed=0, with_settings=True, **settings):
    pipeline, options = tiny(family), {}
    for part in parts:
        model = adapt(pipeline, part, seed=seed, **settings)
        state = peft.get_peft_model_state_dict(model)
        options[f"{part}_lora_layers"] = {name.removeprefix("base_model.model."): state[name] for name in state}
        if with_settings:
            options[f"{part}_lora_adapter_metadata"] = model.peft_config["default"].to_dict()
    pipeline.save_lora_weights(folder, **options)
    return pipeline


def drawn(model, **options):
    return draw(on_cpu(), model, ["a red cat", "a dog"], **options)


def assert_adapted_as(pipeline, results, family):
    assert_drawn_as_by(pipeline, results, tolerance=0.6)
    plain = reference(tiny(family), ["a red cat"], [7], num_inference_steps=4)[0] * 255
    assert np.abs(np.asarray(results[0]["image"]) - plain).max() > 3


@pytest.mark.parametrize("family", FAMILIES)
def test_several_loras_with_strengths_give_what_set_adapters_gives(saved, family):
    denoiser = "transformer" if family == "sd3" else "unet"
    encoders = ["text_encoder", "text_encoder_2"][: 1 + (family != "sd")]
    save_by_diffusers(family, "style", [denoiser, *encoders], lora_alpha=5, use_rslora=True)
    save_by_diffusers(family, "face", [denoiser], seed=1, with_settings=False, r=3)
    pipeline = tiny(family)
    for name in ("style", "face"):
        pipeline.load_lora_weights(name, adapter_name=name)
    pipeline.set_adapters(["style", "face"], [0.4, -1.5])
    results = drawn(saved(family), lora_weights=["style", Path("face", FILE)], lora_scale=[0.4, -1.5])
    assert_adapted_as(pipeline, results, family)


@pytest.mark.hpu(lazy=True)
def test_loras_from_the_command_line_draw_on_a_card(saved):
    save_by_diffusers("sd", "a", ["unet", "text_encoder"])
    adapt(tiny("sd"), "unet", seed=1, lora_alpha=2).save_pretrained("b")
    save_by_diffusers("sd", "b for diffusers", ["unet"], seed=1, lora_alpha=2)
    pipeline = tiny("sd")
    pipeline.load_lora_weights("a", adapter_name="a")
    pipeline.load_lora_weights("b for diffusers", adapter_name="b")
    pipeline.set_adapters(["a", "b"], [0.5, 2])
    words = [
        "--model.model_name_or_path",
        saved("sd"),
        '--model.lora_weights=["a", "b"]',
        "--model.lora_scale=[0.5, 2]",
    ]
    words += ["--data.prompt=a cat", "--model.num_inference_steps=2", "--data.batch_size=1"]
    command("predict", *words, "--trainer.accelerator=hpu", "--output_dir=out")
    expected = reference(pipeline, ["a cat"], [42], num_inference_steps=2)[0] * 255
    np.testing.assert_allclose(Image.open("out/images/000000.png"), expected, atol=0.6)


@pytest.mark.parametrize(
    ("family", "part", "settings"),
    [
        ("sd", "unet", {"lora_alpha": 3, "rank_pattern": {"to_q": 4}, "alpha_pattern": {"to_v": 1}}),
        ("sd3", "transformer", {"use_dora": True}),
        ("sd", "unet", {"init_lora_weights": "pissa", "target_modules": ["to_q", "to_v"]}),
        ("sd", "unet", {"init_lora_weights": "olora", "target_modules": ["to_q", "to_v"]}),
        ("sd", "unet", {"modules_to_save": ["conv_out"], "bias": "all"}),
        ("sd", "unet", {"kind": peft.LoHaConfig, "alpha": 16}),
        ("sdxl", "text_encoder_2", {}),
    ],
    ids=["patterns", "DoRA", "PiSSA", "OLoRA", "whole layers", "LoHa", "text encoder"],
)
def test_what_peft_saved_gives_what_peft_gives(saved, family, part, settings):
    adapt(pipeline := tiny(family), part, **settings).save_pretrained("adapter")
    assert_adapted_as(pipeline, drawn(saved(family), lora_weights="adapter"), family)


def test_other_layouts_of_peft_and_diffusers(saved):
    pipeline = tiny("sd")
    adapt(pipeline, "unet", use_dora=True).save_pretrained("both/unet")
    pipeline.unet.save_lora_adapter("bare")
    for source in ("bare", "both/unet/adapter_model.safetensors"):
        assert_adapted_as(pipeline, drawn(saved("sd"), lora_weights=source), "sd")
    adapt(pipeline, "text_encoder").save_pretrained("both/text_encoder")
    assert_adapted_as(pipeline, drawn(saved("sd"), lora_weights="both"), "sd")
    weights = load_file(file := "both/text_encoder/adapter_model.safetensors")
    as_in_transformers_4 = {n.replace(".model.encoder.", ".model.text_model.encoder."): w for n, w in weights.items()}
    save_file({name: weight.clone() for name, weight in as_in_transformers_4.items()}, file)
    assert_adapted_as(pipeline, drawn(saved("sd"), lora_weights="both"), "sd")


def test_a_dora_that_diffusers_saved_keeps_its_magnitudes_at_any_strength(saved):
    pipeline = save_by_diffusers("sd", "dora", ["unet", "text_encoder"], use_dora=True)
    pipeline.set_adapters("default", 0.5)
    assert_adapted_as(pipeline, drawn(saved("sd"), lora_weights="dora", lora_scale=0.5), "sd")


def kohya(pipeline, scale):
    """Return a file with a rank and an alpha for each layer, and add it to the pipeline by Kohya's own formula."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    ends = ("to_q", "to_v", "to_out.0", "ff.net.2", "conv1", "q_proj", "v_proj", "out_proj", "fc1")
    prefixes = {"unet": "unet", "text_encoder": "te1_text_model", "text_encoder_2": "te2_text_model"}
    for part, prefix in prefixes.items():
        for number, (name, layer) in enumerate(pipeline.components[part].named_modules()):
            if name.endswith(ends):
                rank, alpha, shape = 1 + number % 3, 0.5 + number % 4, layer.weight.shape
                down = (0.2 * torch.randn(rank, *shape[1:], generator=generator)).half()
                up = (0.2 * torch.randn(shape[0], rank, *[1] * (len(shape) - 2), generator=generator)).half()
                layer.weight.data += (
                    scale * alpha / rank * (up.flatten(1).float() @ down.flatten(1).float()).view(shape)
                )
                key = f"lora_{prefix}_{name.removeprefix('text_model.').replace('.', '_')}"
                tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
                tensors[f"{key}.alpha"] = torch.tensor(alpha)
    return tensors


def test_each_layer_of_a_kohya_file_has_its_own_alpha(saved):
    tensors = kohya(pipeline := tiny("sdxl"), 0.7)
    save_file(tensors, "style.safetensors")
    torch.save(tensors, "style.pt")
    for source in ("style.safetensors", "style.pt"):
        assert_adapted_as(pipeline, drawn(saved("sdxl"), lora_weights=source, lora_scale=0.7), "sdxl")


def test_a_lora_on_the_hub_is_fetched_alone(saved, monkeypatch):
    adapt(pipeline := tiny("sd"), "unet").save_pretrained("hub")
    Path("hub/optimizer.bin").touch()
    files = [path.name for path in Path("hub").iterdir()]

    def download(name, allow_patterns):
        Path("fetched").mkdir()
        for file in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            shutil.copy(Path("hub", file), "fetched")
        return "fetched"

    monkeypatch.setattr(huggingface_hub, "list_repo_files", {"someone/style": files}.__getitem__)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_adapted_as(pipeline, drawn(saved("sd"), lora_weights="someone/style"), "sd")
    assert not Path("fetched/optimizer.bin").exists()
    with pytest.raises(RecipeError, match=r"lora_weights` runs/typo: there is no such file or folder here, and none"):
        drawn(saved("sd"), lora_weights="runs/typo")


def test_a_model_tuned_from_merged_loras_exports_plain_weights(saved, album):
    pipeline = tiny("sd")
    for part in ("unet", "text_encoder"):
        adapt(pipeline, part).save_pretrained(f"adapter/{part}")
    words = ["--model.lora_weights=adapter", "--model.learning_rate=0", "--trainer.max_steps=1"]
    train(saved("sd"), album, *words, "--output_dir=run")
    np.testing.assert_allclose(
        by_diffusers(type(pipeline).from_pretrained("run/model")), by_diffusers(pipeline), atol=0.1
    )


class InMemory(StableDiffusionModule):
    def load_pipeline(self):
        return tiny("sd")


def test_what_would_not_give_its_own_result_is_refused_by_name():
    save_by_diffusers("sd", "good", ["unet"])
    good = load_file(f"good/{FILE}")
    stray = {f"unet.up_blocks.7.attentions.0.to_q.lora_{part}.weight": torch.ones(2, 2) for part in "AB"}
    files = {
        "partly": good | stray,
        "second encoder": good | {name.replace("unet", "text_encoder_2"): value for name, value in stray.items()},
        "half": {name: value for name, value in good.items() if "to_q.lora_A" not in name},
        "magnitudes": {"lora_unet_conv_in.dora_scale": torch.ones(2)},
        "embedding": {"emb_params": torch.ones(2, 8)},
        "empty": {},
    }
    for name, tensors in files.items():
        save_file(tensors, f"{name}.safetensors")
    Path("cut.safetensors").write_bytes(Path("good", FILE).read_bytes()[:-9])
    save_by_diffusers("sdxl", "xl", ["unet"])
    save_by_diffusers("sd3", "sd3", ["transformer"])
    adapt(tiny("sd3"), "transformer").save_pretrained("peft of sd3")
    adapt(tiny("sd"), "unet", use_dora=True).save_pretrained("dora")
    adapt(tiny("sd"), "unet", init_lora_weights="pissa", target_modules=["to_q"]).save_pretrained("pissa")
    adapt(tiny("sd"), "unet", init_lora_weights="pissa_niter_2", target_modules=["to_q"]).save_pretrained("random")
    shutil.copy("dora/adapter_model.safetensors", "lone.safetensors")
    shutil.copytree("good", "run/model")
    shutil.copytree("dora", "halved/unet")
    shutil.copytree("dora", "halved/text_encoder", ignore=shutil.ignore_patterns("*.json"))
    Path("nothing").mkdir()
    causes = [
        ("partly.safetensors", 1, r"2 of its \d+ tensors fit no layer of this model: unet\.up_blocks\.7"),
        ("second encoder.safetensors", 1, "fit no layer of this model: text_encoder_2"),
        ("half.safetensors", 1, r"lacks \S+to_q\.lora_A"),
        ("magnitudes.safetensors", 1, "DoRA in Kohya's format"),
        ("embedding.safetensors", 1, "Check that it is a LoRA"),
        ("empty.safetensors", 1, "holds no LoRA weights"),
        ("cut.safetensors", 1, "no whole file"),
        ("lone.safetensors", 1, r"adapter_config\.json"),
        ("halved", 1, "text_encoder has weights, but not"),
        ("xl", 1, "size mismatch"),
        ("sd3", 1, "fit no layer"),
        ("peft of sd3", 1, "which model it was trained on"),
        (["good", "dora"], 1, "DoRA cannot be added to others"),
        ("pissa", 0.5, "pissa has no strength"),
        ("random", 1, "pissa_niter_2"),
        (".", 1, "Give the path of the file"),
        ("run", 1, "folder of a run"),
        ("nothing", 1, "holds no LoRA weights"),
        ("runs/typo/model", 1, "no such file"),
    ]
    for source, scale, cause in causes:
        blamed = source[-1] if isinstance(source, list) else source
        with pytest.raises(RecipeError, match=f"^`--model.lora_weights` {blamed}: .*{cause}"):
            InMemory(lora_weights=source, lora_scale=scale).configure_model()
    for options in ({}, {"lora_weights": ["good"] * 3}):
        with pytest.raises(RecipeError, match=r"--model\.lora_scale"):
            InMemory(lora_scale=[1, 2], **options)
    with pytest.raises(RecipeError, match=r"lora_targets` has 'to_w'"):
        InMemory(lora_rank=2, lora_targets=["to_q", "to_w"]).configure_model()
