from . import LLMDataModule, LLMModule
from .cli import LLMCLI

if __name__ == "__main__":
    LLMCLI.main(LLMModule, LLMDataModule)
