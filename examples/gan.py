"""A GAN under fast DDP: two optimizers, stepped by hand. It learns to draw points from a Gaussian.

Fast DDP averages the gradients of whichever optimizer steps, so there is no `find_unused_parameters` to set.

Without cards: LIGHTNING_HPU_EMULATE=2 python examples/gan.py
"""

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_hpu  # noqa: F401

CENTRE, SPREAD = (2.0, -1.0), 0.5
NOISE = 4


class GAN(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(NOISE, 32), nn.LeakyReLU(0.2), nn.Linear(32, 2))
        self.discriminator = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))

    def forward(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, NOISE, device=self.device))

    def on_train_start(self) -> None:
        torch.manual_seed(self.global_rank)  # each rank draws its own noise

    def training_step(self, real: Tensor) -> None:
        for_discriminator, for_generator = self.optimizers()
        fake = self(len(real))
        self.descend(for_discriminator, self.doubt(real).mean() + F.softplus(self.discriminator(fake.detach())).mean())
        self.descend(for_generator, self.doubt(fake).mean())

    def doubt(self, points: Tensor) -> Tensor:
        """Minus the log of the probability that each point is real."""
        return F.softplus(-self.discriminator(points))

    def descend(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [
            torch.optim.Adam(self.discriminator.parameters(), lr=0.02, betas=(0.5, 0.99)),
            torch.optim.Adam(self.generator.parameters(), lr=0.003, betas=(0.5, 0.99)),
        ]


if __name__ == "__main__":
    L.seed_everything(0)
    model = GAN()
    points = torch.tensor(CENTRE) + SPREAD * torch.randn(150 * 2 * 32, 2)
    trainer = L.Trainer(accelerator="hpu", devices=2, strategy="hpu_fast_ddp", max_epochs=1)
    trainer.fit(model, DataLoader(points, batch_size=32))
    if trainer.is_global_zero:
        x, y = model(1000).mean(0).tolist()
        print(f"The generated points lie around ({x:.2f}, {y:.2f}), and the real ones around {CENTRE}.")
