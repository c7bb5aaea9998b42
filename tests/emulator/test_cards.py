"""Loading the emulator, and who gets which card."""

import os
import sys

import pytest
import torch

import lightning_hpu
from lightning_hpu.emulator import build
from tests.processes import fork_ranks


@pytest.mark.hpu(cards=8)
def test_only_some_calls_acquire_a_card():
    torch.hpu.is_available(), torch.hpu.device_count(), torch.manual_seed(0), torch.hpu.get_rng_state(0)
    torch.hpu.set_device(3)
    torch.hpu.set_device(4)
    assert (torch.hpu.is_initialized(), os.environ["HLS_MODULE_ID"]) == (False, "3")
    assert (torch.hpu.current_device(), torch.hpu.is_initialized()) == (0, True)


@pytest.mark.hpu(cards=2)
def test_a_small_host_without_variables_accepts_index_zero_only():
    with pytest.raises(AssertionError, match="only supported"):
        torch.hpu.set_device(1)


def acquire_while_a_peer_does():
    torch.distributed.init_process_group("gloo")
    outcome = "acquired"
    for turn in range(2):
        if turn == torch.distributed.get_rank():
            try:
                torch.ones(1, device="hpu")
            except RuntimeError as error:
                outcome = str(error)
        torch.distributed.barrier()
    return outcome


@pytest.mark.parametrize(
    ("cards", "env", "second"),
    [
        (2, {}, "acquired"),
        (2, {"HLS_MODULE_ID": "1"}, "acquired"),  # falls back to the free card
        (2, {"HLS_MODULE_ID": "1", "HABANA_VISIBLE_MODULES": "0,1"}, "module 1 is in use"),
        (1, {"HLS_MODULE_ID": "0"}, "module 0 is in use"),
        (1, {"LOCAL_RANK": None}, "no card is free"),
    ],
)
def test_a_module_serves_one_process(cards, env, second):
    outcomes = fork_ranks(acquire_while_a_peer_does, ranks=2, cards=cards, env=env)
    assert outcomes[0] == "acquired"
    assert second in outcomes[1]


def test_unrelated_jobs_have_hosts_of_their_own():
    def job():
        torch.hpu.init()
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank(), world_size=2)
        torch.distributed.barrier()  # both hold module 0 now
        return os.environ["HLS_MODULE_ID"]

    def rank():
        return int(os.environ["JOB"])

    def as_if_started_by_hand(number):
        return {"JOB": str(number), "HLS_MODULE_ID": "0", **dict.fromkeys(("RANK", "LOCAL_RANK", "WORLD_SIZE"))}

    assert fork_ranks(job, ranks=2, cards=1, env=as_if_started_by_hand) == ["0", "0"]


OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"MASTER_ADDR": "localhost", "MASTER_PORT": "12345", "HLS_MODULE_ID": None}),
        (OPEN_MPI, {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1", "HLS_MODULE_ID": "1"}),
        (OPEN_MPI | {"HABANA_VISIBLE_MODULES": "2,5"}, {"HLS_MODULE_ID": "5"}),
        (OPEN_MPI | {"HLS_MODULE_ID": "7", "MASTER_PORT": "1"}, {"HLS_MODULE_ID": "7", "MASTER_PORT": "1"}),
    ],
)
def test_loading_the_bridge_changes_the_environment(given, expected):
    assert fork_ranks(lambda: {name: os.environ.get(name) for name in expected}, cards=8, env=given) == [expected]


def test_autocast_lists_replace_the_defaults_and_are_not_trimmed(tmp_path):
    def dtypes():
        x = torch.ones(2, 2, device="hpu")
        with torch.autocast("hpu"):
            return x.relu().dtype, x.tanh().dtype, (x @ x).dtype

    (tmp_path / "ops").write_text("relu\ntanh \n")
    env = {"PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST": str(tmp_path / "ops")}
    assert fork_ranks(dtypes, env=env) == [(torch.bfloat16, torch.float32, torch.float32)]


def test_emulation_is_announced(capfd):
    fork_ranks(lambda: None, cards=2)
    assert "emulating 2 Gaudi card(s)" in capfd.readouterr().err


@pytest.mark.hpu(cards=0)
def test_emulation_is_refused_beside_a_real_bridge(tmp_path):
    (tmp_path / "habana_frameworks").mkdir()
    sys.path.insert(0, str(tmp_path))
    with pytest.raises(RuntimeError, match="real Gaudi bridge is installed"):
        lightning_hpu.emulate(1)


@pytest.mark.parametrize("value", ["two", "-1", "9"])
def test_a_bad_card_count_is_refused(value, monkeypatch):
    monkeypatch.setenv("LIGHTNING_HPU_EMULATE", value)
    with pytest.raises(ValueError, match=value):
        lightning_hpu.emulator.emulate_if_asked()


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"no C\+\+ compiler.*CXX"):
        build.core_library()


def test_ranks_that_start_together_build_once(tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(
        '#!/bin/sh\necho run >> runs\nfor out; do :; done\nprintf a > "$out"; sleep 1; printf b >> "$out"'
    )
    compiler.chmod(0o755)
    env = {"CXX": str(compiler), "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    assert fork_ranks(lambda: build.core_library().read_text(), ranks=3, cards=0, env=env) == ["ab"] * 3
    assert (tmp_path / "runs").read_text() == "run\n"
