from .datamodule import HPUDataModule

__all__ = ["HPUDataModule"]
