"""This process never emulates. A test marked `hpu` runs in forked processes that do, one per rank."""

import gc
import importlib
import os
import warnings

# Threads do not survive a fork, and the ranks would fight over the cores.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", GLOO_SOCKET_IFNAME="lo")
os.environ["LIGHTNING_HPU_RECIPE_CACHE"] = "0"  # it lies in the home folder
for name in (
    "LIGHTNING_HPU_EMULATE",
    "LIGHTNING_HPU_EMULATE_CARD",
    "LIGHTNING_HPU_FIXES",
    "PT_HPU_LAZY_MODE",
    "HLS_MODULE_ID",
    "HABANA_VISIBLE_MODULES",
):
    os.environ.pop(name, None)

# A fifth of the time of the imports would go into collecting garbage.
USUAL_THRESHOLD = gc.get_threshold()
gc.set_threshold(50_000)

import pytest  # noqa: E402
import torch  # noqa: E402

from lightning_hpu._core.graphs import host_draws  # noqa: E402
from lightning_hpu.emulator.build import core_library  # noqa: E402
from tests.processes import fork_ranks  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("markers", "hpu(cards, ranks, lazy, env): run the test on each rank of an emulated host")
    config.addinivalue_line("markers", "slow: slow by nature, so left out of `make test`")
    config.addinivalue_line("markers", "exhaustive: a slow variation of what CI runs, so left to `make test-all`")
    torch.set_num_threads(1)  # a plugin of pytest may have imported it before the variables were set
    core_library()
    # Most forks compile an update, and would each spend a second on these imports.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # torch's own, about torch
        for module in ("functorch.compile", "networkx", "torch._dynamo.backends.common", "torch._inductor.compile_fx"):
            importlib.import_module(module)


def pytest_collection_finish():
    gc.set_threshold(*USUAL_THRESHOLD)  # the peaks of memory that tests measure depend on it
    # A fork freezes its heap, and HPU graphs would search that for random generators for seconds at every set-up.
    inherited = list(host_draws.HostGenerators()._known.values())
    host_draws._reachable_objects = lambda: [*inherited, *gc.get_objects()]


@pytest.fixture(params=[False, True], ids=["eager", "lazy"])
def lazy(request):
    return request.param


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if marker := pyfuncitem.get_closest_marker("hpu"):
        arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
        options = {"lazy": pyfuncitem.funcargs.get("lazy", False), **marker.kwargs}
        fork_ranks(lambda: pyfuncitem.obj(**arguments), **options)
        return True
