from typing import Any

from .._lightning import LightningDataModule


class HPUDataModule(LightningDataModule):
    """Not offered yet. The name imports, so that a script that does not use it runs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "HPUDataModule, with Habana's media loader, is not offered yet. Give the Trainer a DataLoader, or a"
            " `lightning_hpu.data.StaticLoader`, over torchvision's ImageFolder."
        )
