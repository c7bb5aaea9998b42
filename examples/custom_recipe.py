"""The BERT recipe with a loss of your own. Its command line, presets, data, checkpoints and report all carry over.

Without cards: python examples/custom_recipe.py fit --preset demo --emulate 2 --model.z_loss 1e-3
"""

from typing import Any

from torch import Tensor

from lightning_hpu.data import StaticBatch
from lightning_hpu_recipes.bert import BertDataModule, BertModule
from lightning_hpu_recipes.common.cli import RecipeCLI
from lightning_hpu_recipes.common.tensors import token_losses


class BertWithZLoss(BertModule):
    """Masked language modelling that also keeps the logits small, which steadies training in 16 bits.

    Args:
        z_loss: The weight of the squared logarithm of softmax's denominator.
    """

    def __init__(self, z_loss: float = 1e-4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.z_loss = z_loss

    def losses(self, batch: StaticBatch) -> tuple[Tensor, Tensor]:
        data = batch.data
        logits = self.masked_logits(data["input_ids"], data["attention_mask"], data["masked_positions"])
        losses, counts = token_losses(logits, data["labels"])
        # Padding is masked, never cut out, so that shapes do not depend on the data.
        penalties = logits.float().logsumexp(-1).square().masked_fill(counts == 0, 0)
        return losses.add(penalties, alpha=self.z_loss), counts


if __name__ == "__main__":
    RecipeCLI.main(BertWithZLoss, BertDataModule)
