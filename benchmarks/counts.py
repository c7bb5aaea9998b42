"""What carries over to a card: each recipe's counts at the published size, beside those of a stock loop."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lightning_hpu.diagnostics.estimate import Estimate

from .estimates import architectures, presets
from .estimates.counting import estimate
from .harness import Result

_HEADER = (
    "| Work | Loop | GFLOP per token or image | GB moved | Operators | Peak GB | Compilations | Host waits"
    " | Collectives | Estimated seconds |\n" + "|---" * 10 + "|"
)
# The stock script's case, our preset, and one card's tokens or images in a step.
_WORK = {
    "BERT, 32 x 512, 8 cards": ("bert", "bert-base-batch32", 32 * 512),
    "T5-3B, 1,024 and 128 tokens, 8 cards": ("t5", "t5-3b", 1024 + 128),
    "SmolLM2-135M, fine-tuning, 4 x 2,048": ("llm", None, 4 * 2048),
    "SD3 2B, 16 images of 256 px, 16 cards": ("sd3", "sd3-2b-training-batch16", 16),
    "BLOOMZ 7.1B, 100 new tokens": ("bloomz-7b1", "bloomz-7b1-single", 100),
    "SD 1.4, 4 images in 50 steps": ("stable-diffusion-v1-4", "sd-generation", 4),
}


def run(device: str) -> Iterator[Result | str]:
    if device != "cpu":
        return
    table, found = [_HEADER], {}
    for work, (case, preset, units) in _WORK.items():
        found[case] = _stock(case, fixes=False), _stock(case), _ours(preset) if preset else fine_tuning()
        loops = zip(("stock, bare card", "stock, with our fixes", "our recipe"), found[case], strict=True)
        table += [_row(work if "bare" in loop else "", loop, result, units) for loop, result in loops]
    bare, _, ours = found["bert"]
    yield Result("BERT: peak memory over the bare stock loop's", [ours.memory.total / bare.memory.total], at_most=0.5)
    yield Result("BERT: matrix FLOPs over the bare stock loop's", [ours.work.flops / bare.work.flops], at_most=0.85)
    _, fixed, ours = found["llm"]
    yield Result(
        "SmolLM2: peak memory over the fixed stock loop's", [ours.memory.total / fixed.memory.total], at_most=0.7
    )
    for name, rows, prompt in (("bloomz-7b1", 1, 7), ("Meta-Llama-3-8B", 8, 1000), ("Meta-Llama-3-8B", 64, 1000)):
        what = f"decoding {name} at batch {rows} after {prompt} tokens: bytes over weights and cache in use"
        yield Result(what, [_decoding(name, rows, prompt)], at_most=1.15)
    tuned, fast = (_stock(f"host-bound, {name}", lazy=False).work.operators for name in ("tuned", "fast"))
    yield Result(f"bound by the host: tuned `hpu_ddp`'s {tuned:,.0f} operators over `hpu_fast_ddp`'s", [tuned / fast])
    yield "\n" + "\n".join(table) + "\n"


def _stock(case: str, *, fixes: bool = True, lazy: bool = True) -> Estimate:
    variables = {"LIGHTNING_HPU_FIXES": str(int(fixes)), "PT_HPU_LAZY_MODE": str(int(lazy))}
    return estimate("benchmarks.estimates.stock", case, **variables)


def _ours(preset: str) -> Estimate:
    with tempfile.TemporaryDirectory() as folder:
        return presets.estimated(preset, Path(folder))


def _llm(command: str, name: str, record: dict[str, str], rows: int, *options: str) -> Estimate:
    with tempfile.TemporaryDirectory() as folder:
        architectures.write(name, model := Path(folder, "model"))
        (data := Path(folder, "data.jsonl")).write_text((json.dumps(record) + "\n") * rows, encoding="utf-8")
        given = f"--model.model_name_or_path={model}", f"--data.{'train' if command == 'fit' else command}_file={data}"
        return estimate("lightning_hpu_recipes.llm", command, *given, *options, PT_HPU_LAZY_MODE="1")


def fine_tuning() -> Estimate:
    options = "--data.batch_size=4", "--data.max_length=2048", "--data.hold_out=0", "--trainer.precision=bf16-mixed"
    return _llm("fit", "SmolLM2-135M", {"text": "a " * 2045}, 16, *options)


def _decoding(name: str, rows: int, prompt: int) -> float:
    """The mean of 256 steps. The embedding is not among the weights, unless it is also the head."""
    options = f"--data.batch_size={rows}", "--model.ignore_eos=true", "--trainer.precision=bf16-true"
    short, long = (
        _llm("predict", name, {"prompt": "a " * prompt}, rows, *options, f"--model.max_new_tokens={n}")
        for n in (1, 257)
    )
    config = architectures.CONFIGS[name]
    weights = long.memory.weights - (0 if config.tie_word_embeddings else 2 * config.vocab_size * config.hidden_size)
    shared = getattr(config, "num_key_value_heads", config.num_attention_heads) / config.num_attention_heads
    cache = 4 * config.num_hidden_layers * config.hidden_size * shared * rows * (prompt + 128)
    return (long.work.bytes_moved - short.work.bytes_moved) / 256 / (weights + cache)


def _row(work: str, loop: str, result: Estimate, units: int) -> str:
    done, seconds = result.work, result.for_card("gaudi2")["step_seconds"]
    sizes = done.flops / units / 1e9, done.bytes_moved / 2**30, done.operators, result.memory.total / 2**30
    counts = result.compilations, result.host_waits, done.collectives, seconds
    return f"| {work} | {loop} | {' | '.join(presets.rounded(value, 3) for value in (*sizes, *counts))} |"
