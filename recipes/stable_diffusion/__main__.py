from . import StableDiffusionDataModule, StableDiffusionModule
from .cli import StableDiffusionCLI

if __name__ == "__main__":
    StableDiffusionCLI.main(StableDiffusionModule, StableDiffusionDataModule)
