"""Unmodified Transformers and Diffusers models get, under the Trainer on a card, every gradient of the CPU."""

import copy
from functools import partial

import diffusers
import pytest
import torch
import transformers as hf
from lightning.pytorch import LightningModule

from lightning_hpu.utilities import attention_calls
from tests.models import loader, trainer

pytestmark = pytest.mark.hpu

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {"vocab_size": 64, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3, **SIZES}
TWO_STACKS = {"vocab_size": 64, "d_model": 32, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
TWO_STACKS |= {"decoder_start_token_id": 2, "encoder_layers": 1, "decoder_layers": 1}
TWO_STACKS |= {f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")}
TWO_STACKS |= {f"{stack}_ffn_dim": 48 for stack in ("encoder", "decoder")}


def padding(side, length):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[1, : length // 3] = 0
    return mask if side == "left" else mask.flip(1)


def text(side):
    ids, mask = torch.randint(4, 64, (2, 12)), padding(side, 12)
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)  # padding neither predicts nor is predicted
    return {"input_ids": ids.masked_fill(mask == 0, 1), "attention_mask": mask, "labels": labels}


def images(side):
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}


def spectra(side):
    return {"input_features": torch.randn(2, 8, 24), "labels": text(side)["labels"]}


def waves(side):
    return {"input_values": torch.randn(2, 120), "attention_mask": padding(side, 120), "labels": torch.tensor([0, 1])}


def latents(side):
    text_states = {"encoder_hidden_states": torch.randn(2, 6, 16), "encoder_attention_mask": padding(side, 6)}
    return {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3, 900]), **text_states}


def patches(side):
    conditions = {"encoder_hidden_states": torch.randn(2, 6, 16), "pooled_projections": torch.randn(2, 8)}
    return {"hidden_states": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3.0, 900]), **conditions}


def transformer(task, config_class, **options):
    def make(attention):
        config = config_class(**options)
        for name, value in config.to_dict().items():
            if "drop" in name and isinstance(value, float):
                setattr(config, name, 0.0)
        return getattr(hf, f"AutoModelFor{task}").from_config(config, attn_implementation=attention)

    return make


def unet(attention):
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",) * 2, "up_block_types": ("CrossAttnUpBlock2D",) * 2}
    sizes = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 2}
    model = diffusers.UNet2DConditionModel(cross_attention_dim=16, **blocks, **sizes)
    if attention == "eager":
        model.set_default_attn_processor()
    return model


def mmdit(attention):
    sizes = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16}
    given = {"in_channels": 4, "out_channels": 4, "joint_attention_dim": 16, "pooled_projection_dim": 8}
    return diffusers.SD3Transformer2DModel(sample_size=8, pos_embed_max_size=8, **sizes, **given)


BOTH = ("eager", "sdpa")
masked, causal = partial(transformer, "MaskedLM"), partial(transformer, "CausalLM")
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
WHISPER = {"num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 16, **TWO_STACKS}
WAV2VEC = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (4, 3), "num_conv_pos_embeddings": 4, **SIZES}
WAV2VEC |= {"num_conv_pos_embedding_groups": 2, "apply_spec_augment": False, "feat_extract_norm": "layer"}
SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4}
ARCHITECTURES = {
    "bert": (masked(hf.BertConfig, **TEXT), text, BOTH),
    "roberta": (masked(hf.RobertaConfig, **TEXT), text, BOTH),
    "gpt2": (causal(hf.GPT2Config, vocab_size=64, n_embd=32, n_layer=2, n_head=4), text, BOTH),
    "llama": (causal(hf.LlamaConfig, num_key_value_heads=2, **TEXT), text, BOTH),
    "mistral": (causal(hf.MistralConfig, num_key_value_heads=1, sliding_window=4, **TEXT), text, BOTH),
    "bloom": (causal(hf.BloomConfig, vocab_size=64, hidden_size=32, n_layer=2, n_head=4), text, ("eager",)),
    "t5": (transformer("Seq2SeqLM", hf.T5Config, vocab_size=64, **T5), text, ("eager", None)),
    "bart": (transformer("Seq2SeqLM", hf.BartConfig, **TWO_STACKS), text, BOTH),
    "vit": (transformer("ImageClassification", hf.ViTConfig, image_size=16, patch_size=4, **SIZES), images, BOTH),
    "swin": (transformer("ImageClassification", hf.SwinConfig, **SWIN), images, ("eager", None)),
    "whisper": (transformer("SpeechSeq2Seq", hf.WhisperConfig, **WHISPER), spectra, BOTH),
    "wav2vec2": (transformer("AudioClassification", hf.Wav2Vec2Config, **WAV2VEC), waves, BOTH),
    "unet": (unet, latents, BOTH),
    "mmdit": (mmdit, patches, ("sdpa",)),
}


class Learner(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        output = self.model(**batch)
        return output["loss"] if "loss" in output else (output["sample"].float() - 1).square().mean()

    def on_before_optimizer_step(self, optimizer):
        self.gradients = gradients_of(self)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def gradients_of(module):
    return {name: p.grad.cpu().clone() for name, p in module.named_parameters() if p.grad is not None}


def on_cpu(model, batch, autocast):
    learner = Learner(copy.deepcopy(model))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = learner.training_step(batch)
    loss.backward()
    return gradients_of(learner)


def on_card(model, batch, precision):
    learner = Learner(copy.deepcopy(model))
    trainer(precision=precision).fit(learner, loader([batch]))
    return learner.gradients


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_gradient_is_the_cpus(name, lazy, recwarn):
    make, make_batch, attentions = ARCHITECTURES[name]
    for attention in attentions:
        for side in ("left", "right") if make_batch in (text, waves, latents) else ("right",):
            torch.manual_seed(0)
            model, batch = make(attention), make_batch(side)
            exact = on_cpu(model, batch, autocast=False)
            largest = max(gradient.norm() for gradient in exact.values())
            torch.testing.assert_close(on_card(model, batch, "32-true"), exact, atol=1e-5 * largest, rtol=1e-4)

            rounded, mixed = on_cpu(model, batch, autocast=True), on_card(model, batch, "bf16-mixed")
            assert mixed.keys() == exact.keys()
            for key, gradient in exact.items():  # as close as the CPU's own bfloat16 comes, give or take
                allowed = 3 * (rounded[key] - gradient).norm() + 0.03 * gradient.norm() + 1e-4 * largest
                assert (mixed[key] - gradient).norm() <= allowed, (attention, side, key)
    if "sdpa" in attentions:
        assert attention_calls().keys() == {"fused"}
    assert not [warning for warning in recwarn if "fused attention" in str(warning.message)]
