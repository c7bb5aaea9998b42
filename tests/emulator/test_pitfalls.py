"""Naive use of each vendor feature goes wrong here as it does on a card. The plugin's tests rest on that."""

import copy
import io
import pickle
import zipfile
from collections import UserDict

import pytest
import torch
from torch import nn

from tests.models import mlp
from tests.processes import BARE

pytestmark = pytest.mark.hpu(lazy=True)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.count = function, 0

    def forward(self, x):
        self.count += 1
        return self.function(x)


def graphed(function):
    return torch.hpu.wrap_in_hpu_graph(Calls(function))


def full(value, size=2, dtype=None):
    return torch.full((size,), value, device="hpu", dtype=dtype)


def test_a_replay_skips_python_and_overwrites_earlier_inputs_and_outputs():
    module, first_input = graphed(lambda x: x * 2), full(1.0)
    first_output = module(first_input)
    assert module(full(5.0)).tolist() == first_output.tolist() == [10, 10]
    assert (module.count, first_input.tolist()) == (1, [5, 5])


def test_a_branch_on_values_is_frozen():
    module = graphed(lambda x: x + 1 if x.sum() > 0 else x - 1)
    module(full(1.0))
    assert module(full(-5.0)).tolist() == [-4, -4]


def test_a_shape_that_depends_on_values_fails_at_replay():
    module = graphed(lambda x: x[x > 0])
    module(full(1.0))
    with pytest.raises(RuntimeError, match="static shapes"):
        module(full(-1.0))


def test_the_cache_key_omits_dtype_and_training_mode():
    module = torch.hpu.wrap_in_hpu_graph(nn.Dropout())
    first = module(full(1.0, 64)).clone()
    in_eval = module.eval()(full(1.0, 64, torch.bfloat16))
    assert (in_eval.dtype, in_eval.min().item()) == (torch.float32, 0)
    assert not torch.equal(in_eval, first)


def test_a_user_dict_keeps_its_first_values():
    module, batch = graphed(lambda batch: batch["x"] + 0), UserDict(x=full(1.0))
    module(batch)
    assert module(UserDict(x=full(2.0))).tolist() == [1, 1]


def test_shapes_past_max_graphs_run_as_python():
    module = torch.hpu.wrap_in_hpu_graph(Calls(torch.sin), max_graphs=1)
    for size in (1, 1, 2, 2):
        module(full(1.0, size))
    assert module.count == 3


def test_gradients_of_training_graphs_alias_fixed_buffers():
    layer = torch.hpu.ModuleCacher()(nn.Linear(2, 1, bias=False).to("hpu"))
    for value in (1.0, 10.0):
        layer(full(value)[None]).sum().backward()
    assert layer.weight.grad.tolist() == [[20, 20]]  # not 11: the replay overwrote the first gradient


@pytest.mark.hpu(lazy=True, env=BARE)
def test_the_wrappers_refuse_what_the_bridge_refuses():
    with pytest.raises(AssertionError, match="hooks"):
        torch.hpu.make_graphed_callables(mlp().to("hpu")[0], (full(1.0, 8),))
    with pytest.raises(AssertionError, match=r"\*args"):
        torch.hpu.ModuleCacher()(nn.Module())
    torch.distributed.init_process_group("hccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with torch.hpu.graph(graph := torch.hpu.HPUGraph()):
        with pytest.raises(RuntimeError, match="nested"):
            graph.capture_begin()
        with pytest.raises(RuntimeError, match="Collectives"):
            torch.distributed.all_reduce(full(1.0))


@pytest.mark.hpu(lazy=False)
def test_graphs_need_lazy_mode():
    with pytest.raises(RuntimeError, match="lazy mode"):
        graphed(torch.sin)(full(1.0))


def test_compiling_needs_eager_mode():
    with pytest.raises(Exception, match="eager mode"):
        torch.compile(lambda x: x.sin(), backend="hpu_backend")(full(1.0))


def test_a_source_reused_after_a_non_blocking_copy_is_read_too_late():
    source = torch.zeros(2**18)
    on_card = source.to("hpu", non_blocking=True)
    source.fill_(1)
    assert on_card.max().item() == 1


def test_fused_adamw_has_other_defaults_and_forgets_a_stock_step_count():
    from habana_frameworks.torch.hpex.optimizers import FusedAdamW

    weight = nn.Parameter(full(1.0))
    weight.grad = full(1e-6)
    fused = FusedAdamW([weight], lr=1.0)
    fused.step()
    # Worked by hand: eps of 1e-6 is added to sqrt(v) before the bias correction, and nothing decays.
    root = 0.001**0.5
    assert weight[0].item() == pytest.approx(1 - root / (root + 1))
    assert (fused.param_groups[0]["step"], fused.state[weight]["step"]) == (1, 0)

    stock = torch.optim.AdamW([weight])
    for _ in range(5):
        stock.step()
    fused.load_state_dict(copy.deepcopy(stock.state_dict()))
    fused.step()
    assert fused.param_groups[0]["step"] == 1


def test_fused_clipping_returns_the_vendors_shapes():
    from habana_frameworks.torch.hpex.normalization import FusedClipNorm

    weight = nn.Parameter(full(0.0, 4))
    clipper = FusedClipNorm([weight], 1.0)
    assert clipper.clip_norm([weight]).device.type == "cpu"
    weight.grad = full(2.0, 4)
    assert clipper.clip_norm([weight]).tolist() == [4]
    assert weight.grad.tolist() == pytest.approx([0.5] * 4)


def test_torch_save_unties_weights_and_writes_what_stock_torch_refuses():
    weight = full(1.0)
    torch.save({"a": weight, "b": weight}, "file.pt")
    loaded = torch.load("file.pt")
    assert loaded["a"].data_ptr() != loaded["b"].data_ptr()
    pickled = io.BytesIO(zipfile.Path("file.pt", "file/data.pkl").read_bytes())
    with pytest.raises(pickle.UnpicklingError), pytest.warns(UserWarning, match="protocol 4"):
        torch._weights_only_unpickler.load(pickled)
