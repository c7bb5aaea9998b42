"""A hand-written loop with Fabric, on every card of the host. Without a card: `LIGHTNING_HPU_EMULATE=2`."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from lightning_hpu.data import StaticLoader
from lightning_hpu.fabric import GaudiConfig, HPUFastDDPStrategy


def main() -> None:
    strategy = HPUFastDDPStrategy(gaudi_config=GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True))
    fabric = L.Fabric(accelerator="hpu", strategy=strategy, precision="bf16-mixed")
    fabric.launch()
    fabric.seed_everything(0)
    fabric.print(f"Training on {fabric.world_size} x {fabric.device.type}")

    points = torch.randn(1000, 2)
    dataset = TensorDataset(points, (points.norm(dim=1) < 1).long())  # is a point inside the unit circle?
    loader = fabric.setup_dataloaders(StaticLoader(dataset, batch_size=32, shuffle=True))
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.02))

    for epoch in range(4):
        correct = torch.zeros((), device=fabric.device)  # kept on the card, so that no step waits for it
        for batch in loader:
            inputs, labels = batch.data
            logits = model(inputs)
            fabric.backward(batch.loss(F.cross_entropy(logits, labels, reduction="none")))
            fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
            optimizer.step()
            optimizer.zero_grad()
            correct += batch.sum(logits.argmax(1) == labels)
        accuracy = fabric.all_reduce(correct, reduce_op="sum").item() / len(dataset)
        fabric.print(f"epoch {epoch}: accuracy {accuracy:.3f}")
    fabric.save("circle.ckpt", {"model": model, "optimizer": optimizer, "loader": loader})


if __name__ == "__main__":
    main()
