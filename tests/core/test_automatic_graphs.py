"""With `use_hpu_graphs="auto"`, the user's Python always runs, and the libraries' large modules are replayed."""

import functools
import pickle

import pytest
import torch
import transformers
from torch import nn

from lightning_hpu import GaudiConfig, SingleHPUStrategy, emulator
from lightning_hpu._core.graphs import GraphCache, library_code
from lightning_hpu._core.layers import rms_norm
from tests.models import Regression, batches, loader, trainer

TINY = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def stack(layers=6):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))


class Own(nn.Module):
    def __init__(self, read=lambda: 1, body=stack):
        super().__init__()
        self.body, self.read = body(), read

    def forward(self, x):
        return self.body(x) * self.read()


def automatic(net):
    return GraphCache(net.to("hpu"), training=False, inference=True, limit=32, libraries_only=True)


@pytest.mark.hpu(lazy=True)
@pytest.mark.filterwarnings("error:.*HPU graph")
def test_own_code_runs_in_every_step_of_every_run(monkeypatch):
    replays, stock = [], torch.hpu.HPUGraph.replay
    monkeypatch.setattr(torch.hpu.HPUGraph, "replay", lambda graph: (replays.append(1), stock(graph)))
    decided = trainer(strategy=SingleHPUStrategy(gaudi_config=GaudiConfig.recommended())).strategy
    first = trainer(accelerator="auto", strategy=pickle.loads(pickle.dumps(decided)))
    for run in (first, first, trainer(strategy=SingleHPUStrategy(gaudi_config=decided.gaudi_config))):
        replays.clear()
        steps = iter(range(100))
        model = Regression(lambda: Own(lambda: next(steps)))  # noqa: B023
        outputs = run.predict(model, loader(batches(4)))
        expected = [model.net.body(x).detach() * step for step, (x, _) in enumerate(batches(4))]
        torch.testing.assert_close(outputs, expected)
        assert len(replays) == 2  # of the body, after a trial and a capture


@pytest.mark.hpu(lazy=True)
@torch.no_grad()
def test_small_parts_cost_no_launches_and_later_changes_are_respected():
    def launches(net):
        for _ in range(3):
            before = emulator.counts()
            net(x + 1).cpu()
        return (emulator.counts() - before).flushes

    x, small, large = torch.ones(4, 8, device="hpu"), Own(body=lambda: stack(5)).to("hpu"), Own().to("hpu")
    plain = launches(small)
    automatic(small)
    cache = automatic(large)
    assert (launches(small), launches(large), cache.size) == (plain, plain + 2, 1)

    steps = iter(range(100))
    large.body[-1].forward = lambda x: torch.full_like(x, next(steps))
    assert [large(x).mean().item() for _ in range(4)] == [0, 1, 2, 3]
    assert cache.size == 0
    cache.add(step := Own(body=nn.Tanh))
    launches(step)
    assert cache.size == 1


@pytest.mark.hpu(lazy=True)
def test_what_counts_as_library_code(monkeypatch):
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY))
    with rms_norm.converted(llama):
        assert library_code.is_all(llama)
    assert library_code.is_all(transformers.BertForMaskedLM(transformers.BertConfig(**TINY)))
    assert library_code.is_all(nn.TransformerEncoderLayer(8, 2, 8))
    assert not library_code.is_all(nn.TransformerEncoderLayer(8, 2, 8, activation=lambda x: x))
    assert not library_code.is_all(nn.Sequential(stack(), Own()))

    source = transformers.models.llama.modeling_llama
    disguised = functools.wraps(source.LlamaMLP.forward)(lambda self, x: x)
    for owner, name, value in [
        (source.LlamaMLP, "forward", disguised),
        (source, "apply_rotary_pos_emb", disguised),
        (llama.config, "extras", {"scale": [functools.partial(disguised, 1)]}),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value, raising=False)
            assert not library_code.is_all(llama), name
    transformers.AttentionInterface.register("own", disguised)
    assert not library_code.is_all(llama)
