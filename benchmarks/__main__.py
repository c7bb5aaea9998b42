"""Run the comparisons and print a Markdown table."""

import argparse
import importlib
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

_HERE = Path(__file__).parent
NAMES = [path.stem for path in sorted(_HERE.glob("*.py")) if "\ndef run(" in path.read_text(encoding="utf-8")]
NAMES.sort(key="counts".__eq__)  # its own table comes last


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default, all")
    parser.add_argument("--device", choices=["cpu", "cuda", "hpu"], default="cpu")
    parser.add_argument("--rows-only", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    if arguments.rows_only:
        _run(arguments.names[0], arguments.device)
        return 0
    print(f"| comparison on {arguments.device} | median | range | target |\n|---|---|---|---|", flush=True)
    # A process each: one benchmark's threads, emulator or card must not be the next one's.
    command = [sys.executable, "-m", "benchmarks", "--rows-only", "--device", arguments.device]
    return max(abs(subprocess.run([*command, name]).returncode) for name in arguments.names or NAMES)


def _run(name: str, device: str) -> None:
    from lightning_hpu import emulator

    if device == "hpu" and emulator.is_active():
        sys.exit("Emulated time is no measure of a card. Unset LIGHTNING_HPU_EMULATE.")
    table = sys.stdout
    with redirect_stdout(sys.stderr):  # libraries print too
        for result in importlib.import_module(f"benchmarks.{name}").run(device):
            print(result, file=table, flush=True)


if __name__ == "__main__":
    sys.exit(main())
