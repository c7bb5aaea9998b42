"""Generate with `tiny` split over two cards, and write each rank's peak bytes on its card and in its process.

A script, because a forked rank's memory depends on what earlier tests left in its parent.
"""

import ctypes
import json
import threading
from pathlib import Path

import lightning_hpu
from lightning_hpu._core import bridge
from lightning_hpu_recipes.llm import LLMDataModule, LLMModule
from tests.models import trainer


def own_bytes():
    """Without mapped files, which all ranks share and the system can drop."""
    ctypes.CDLL(None).malloc_trim(0)  # freed pages that malloc keeps would hide growth, or count as it
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def main():
    lightning_hpu.emulate(2)
    # Their code is no part of the model, so it loads before the first reading.
    import deepspeed  # noqa: F401
    from transformers import BloomForCausalLM, LlamaForCausalLM  # noqa: F401

    runner, readings, stop = trainer(devices=2), [own_bytes()], threading.Event()

    def watch():
        while not stop.wait(0.002):
            readings.append(own_bytes())

    threading.Thread(target=watch, daemon=True).start()
    runner.predict(LLMModule("tiny", max_new_tokens=2, tensor_parallel=2), LLMDataModule(prompt="w1"))
    stop.set()
    peaks = bridge.hpu().max_memory_allocated(), max(readings) - readings[0]
    Path(f"{runner.global_rank}.json").write_text(json.dumps(peaks))


if __name__ == "__main__":
    main()
