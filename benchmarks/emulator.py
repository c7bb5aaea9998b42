"""What emulation costs: a training step of bert-base on the emulated card, over the same step on the CPU.

This measures the emulator, on the CPU. It says nothing about Gaudi.
"""

import copy
from collections.abc import Iterator

import torch
from transformers import BertConfig, BertForMaskedLM

import lightning_hpu
from benchmarks.harness import Result, Side, compare

_BATCH, _LENGTH = 2, 128


def run(device: str) -> Iterator[Result]:
    if device != "cpu":
        return
    lightning_hpu.emulate()
    torch.manual_seed(0)
    model = BertForMaskedLM(BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
    tokens = torch.randint(model.config.vocab_size, (_BATCH, _LENGTH))
    emulated, native = _training_step(copy.deepcopy(model).to("hpu"), tokens), _training_step(model, tokens)
    yield Result("emulated over native step time, bert-base", compare(native, emulated), at_most=1.2)


def _training_step(model: BertForMaskedLM, tokens: torch.Tensor) -> Side:
    optimizer, tokens = torch.optim.AdamW(model.parameters(), lr=1e-5), tokens.to(model.device)

    def step() -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return torch.tensor(loss.item())

    return step
