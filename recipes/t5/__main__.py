from ..common.cli import RecipeCLI
from . import T5DataModule, T5Module

if __name__ == "__main__":
    RecipeCLI.main(T5Module, T5DataModule)
