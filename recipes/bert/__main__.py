from ..common.cli import RecipeCLI
from . import BertDataModule, BertModule

if __name__ == "__main__":
    RecipeCLI.main(BertModule, BertDataModule)
