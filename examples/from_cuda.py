"""A LightningModule written for CUDA, moved to Gaudi by the two marked lines. It learns to tell three spirals apart.

Without a card: LIGHTNING_HPU_EMULATE=1 python examples/from_cuda.py
"""

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_hpu  # noqa: F401  # new


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        points, arms = batch
        return F.cross_entropy(self.net(points), arms)

    def test_step(self, batch: list[Tensor]) -> None:
        points, arms = batch
        self.log("accuracy", (self.net(points).argmax(1) == arms).sum() / len(arms))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.02)


def spirals(count: int) -> DataLoader:
    arms, radii = torch.randint(3, (count,)), 0.2 + torch.rand(count)
    angles = 4 * radii + 2 * torch.pi * arms / 3 + 0.1 * torch.randn(count)
    points = radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
    return DataLoader(TensorDataset(points, arms), batch_size=64)


if __name__ == "__main__":
    L.seed_everything(0)
    model = Classifier()
    trainer = L.Trainer(
        accelerator="hpu",  # was "cuda"
        devices=1,
        precision="bf16-mixed",
        max_epochs=1,
    )
    trainer.fit(model, spirals(4096))
    trainer.test(model, spirals(512))
