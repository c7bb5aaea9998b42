"""Teach SmolLM2-135M-Instruct to answer with dates in ISO form, from a file of conversations.

LIGHTNING_HPU_EMULATE=2 python examples/chat.py runs/chat
"""

import datetime
import json
import random
import subprocess
import sys
from pathlib import Path


def write_conversations(path: Path, days: list[int]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for date in map(datetime.date.fromordinal, days):
            question = {"role": "user", "content": f"Tidy up: {date.day} {date:%B %Y}"}
            answer = {"role": "assistant", "content": date.isoformat()}
            print(json.dumps({"messages": [question, answer]}), file=file)


def run(command: str, output: Path, *options: str) -> dict[str, float]:
    shared = ["--trainer.accelerator=hpu", "--trainer.devices=2", "--data.system_prompt=Be brief."]
    recipe = [sys.executable, "-m", "lightning_hpu_recipes.llm", command, f"--output_dir={output}"]
    subprocess.run([*recipe, *shared, *options], check=True)
    return json.loads((output / "metrics.json").read_text(encoding="utf-8"))


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    train, held_out = folder / "train.jsonl", folder / "held_out.jsonl"
    days = random.Random(0).sample(range(710_000, 740_000), 192)
    write_conversations(train, days[32:])
    write_conversations(held_out, days[:32])

    data = f"--data.train_file={train}", f"--data.validation_file={held_out}", "--data.max_length=96"
    tuning = "--model.lora_rank=8", "--model.learning_rate=2e-3", "--data.batch_size=1", "--trainer.max_epochs=1"
    questions = f"--data.predict_file={held_out}", "--model.max_new_tokens=12", "--data.batch_size=16", "--lazy"
    before = run("predict", folder / "before", *questions)
    fit = run("fit", folder / "fit", *data, *tuning)
    after = run("predict", folder / "after", *questions, f"--model.model_name_or_path={folder / 'fit' / 'model'}")
    print(f"held-out loss: {fit['val_loss_before']:.3f} before, {fit['val_loss']:.3f} after")
    print(f"exact match: {before['exact_match']:.2f} before, {after['exact_match']:.2f} after")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
