"""No false alarms, on models of many kinds."""

import pytest
import torch
import transformers as T
from lightning.pytorch import LightningModule
from torch import nn

from lightning_hpu.callbacks import GaudiCheck
from tests.models import trainer

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = {**SIZES, "vocab_size": 32, "num_key_value_heads": 1, "pad_token_id": 0}
TOKENS, MASK = torch.randint(3, 32, (4, 8)), torch.full((4, 1, 8, 8), -1e9).triu(1)


def text(kind, **more):
    config = T.AutoConfig.for_model(kind, **TEXT, **more)
    return T.AutoModel.from_config(config), {"input_ids": TOKENS, "attention_mask": MASK}


def layers(shape, *parts):
    return nn.Sequential(*parts), {"input": torch.randn(4, *shape)}


MODELS = {
    "mlp": lambda: layers([8], nn.Linear(8, 16), nn.GELU(), nn.Dropout(), nn.LayerNorm(16)),
    "cnn": lambda: layers([3, 8, 8], nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
    "decoder": lambda: layers([4, 4, 4], nn.ConvTranspose2d(4, 4, 2), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2)),
    "lstm": lambda: layers([5, 8], nn.LSTM(8, 8, batch_first=True)),
    "gru": lambda: layers([5, 8], nn.GRU(8, 8, batch_first=True)),
    "encoder": lambda: layers([5, 8], nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
    "vit": lambda: (
        T.ViTModel(T.ViTConfig(**SIZES, image_size=8, patch_size=4)),
        {"pixel_values": torch.randn(4, 3, 8, 8)},
    ),
    **{kind: lambda kind=kind: text(kind) for kind in ("bert", "roberta", "gpt2", "llama", "qwen2")},
}


class Wrapper(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch)[0].float().square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.hpu
@pytest.mark.parametrize("name", MODELS)
def test_a_clean_model_has_no_finding(name):
    (model, batch), check = MODELS[name](), GaudiCheck()
    trainer(callbacks=check, precision="bf16-mixed", gradient_clip_val=1).fit(Wrapper(model), iter([batch] * 6))
    assert (check.report.findings, check.report.steps) == ([], {"training": 6})
