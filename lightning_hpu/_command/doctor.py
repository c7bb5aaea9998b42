"""Say what Gaudi software is installed, and what is wrong with it. No card is acquired."""

# This file runs on its own when torch cannot be imported, so it imports the standard library only.
import argparse
import ast
import csv
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Iterator, Mapping
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple

MODE, VISIBLE, MODULE = "PT_HPU_LAZY_MODE", "HABANA_VISIBLE_MODULES", "HLS_MODULE_ID"
_LISTS = ("PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", "PT_HPU_AUTOCAST_FP32_OPS_LIST")
_KERNELS = "GC_KERNEL_PATH"
_PREFIXES = ("PT_HPU_", "PT_ENABLE_", "HABANA_", "HLS_", "HCCL_", "LIGHTNING_HPU_", "TORCH_DEVICE_BACKEND_")
# People paste our reports into public threads. Only these variables are known to hold no secret.
_KNOWN = {MODE, VISIBLE, MODULE, _KERNELS, *_LISTS, "HABANA_VISIBLE_DEVICES", "HABANA_LOGS", "HABANA_PROFILE"}
_KNOWN |= {"HCCL_SOCKET_IFNAME", "PT_HPU_PLACE_ON_CPU", "PT_HPU_RECIPE_CACHE_CONFIG"}
_KNOWN |= {f"LIGHTNING_HPU_{name}" for name in ("EMULATE", "EMULATE_CARD", "GAUDI_CONFIG")}
_ON_OR_OFF = ("", "0", "1", "true", "false")
_NAMED_AS_SECRET = re.compile("TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH", re.IGNORECASE)
_SHORTEST_PASSWORD, _SHORTEST_KEY = 4, 12  # shorter values would match common numbers and words
_URL = re.compile(r"(\w+://)(?:[^\s/]*@)?([^\s?]*)(?:\?[^\s'\")]*)?")
_IMPORT_TORCH = ("torch", "lightning", "transformers", "diffusers", "habana_frameworks")  # as prefixes
_IDLE_MIB = 2048  # a free card shows under 1 GB in use, and the bridge reserves nearly all of a card that it takes
_SECONDS = 180
_REINSTALL = "Reinstall torch and the bridge from one Gaudi release, and keep pip from replacing torch."
_DRIVER = (
    "Load the driver (`modprobe habanalabs`); start containers with `--runtime=habana -e HABANA_VISIBLE_DEVICES=all`."
)
_SAME_RELEASE = "Use the driver and the container of one Gaudi release."
_SETTING = re.compile(r"(?:environ\[|environ\.setdefault\(|environ\.update\(\{?|putenv\()'?(PT_\w+)(?:'\] =|',|':|=)")


class Row(NamedTuple):
    """With a remedy, it is a fault."""

    topic: str
    text: str
    remedy: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", nargs="?", type=Path, help="also look for variables that this script sets too late")
    parser.epilog = "Exit status: 1 if something is wrong."


def main(arguments: argparse.Namespace) -> int:
    late = list(_late_settings(arguments.script)) if arguments.script else []
    rows = [*examine(), *late]
    print(as_text(rows))
    return int(any(row.remedy for row in rows))


def examine(env: Mapping[str, str] = os.environ) -> list[Row]:
    facts = _probe(env)
    cards, modules = _emulated_cards(facts) if facts.get("emulated") else _real_cards(facts, env)
    return [*_software(facts, env), *cards, *_variables(modules, env)]


def as_text(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        lines += _wrap(f"{'FAULT' if row.remedy else 'ok':6}{row.topic:11}", row.text)
        lines += _wrap(" " * 17, f"Remedy: {row.remedy}") if row.remedy else []
    faults = sum(bool(row.remedy) for row in rows)
    return "\n".join([*lines, f"{faults} fault{'s' * (faults != 1)}." if faults else "Nothing is wrong."])


def without_secrets(text: str, env: Mapping[str, str]) -> str:
    """Clean what another program has printed: a variable's value becomes its name, and a URL loses login and query."""
    for name, value in sorted(env.items(), key=lambda item: -len(item[1])):
        is_password = len(value) >= _SHORTEST_PASSWORD and _NAMED_AS_SECRET.search(name)
        is_key = len(value) >= _SHORTEST_KEY and not value.startswith("/")
        if name not in _KNOWN and value.lower() not in _ON_OR_OFF and (is_password or is_key):
            text = text.replace(value, f"${name}")
    return _URL.sub(r"\1\2", text)


def _wrap(head: str, text: str) -> list[str]:
    wrapper = textwrap.TextWrapper(110, head, " " * len(head), break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(text)


def _probe(env: Mapping[str, str]) -> dict[str, Any]:
    """Import in another process, which may crash or hang. `stage` is the import that it got to."""
    status, output, errors = _run(sys.executable, "-c", Path(__file__).with_name("probe.py").read_text(), env=env)
    facts: dict[str, Any] = {"stage": "torch"}
    for line in re.findall(r"^probe: (.*)$", output, re.MULTILINE):
        facts |= json.loads(line)
    if "error" in facts:
        facts["error"] = without_secrets(facts["error"], env)
    elif facts["stage"] != "done":
        facts["error"] = f"the process {status or 'ended'}. {without_secrets(errors, env).strip()[-300:]}"
    return facts


def _run(*command: str, env: Mapping[str, str] | None = None) -> tuple[str, str, str]:
    """How the command failed, if it did, and its two outputs."""
    try:
        done = subprocess.run(command, env=env, capture_output=True, timeout=_SECONDS, check=False)
    except subprocess.TimeoutExpired as late:
        return f"gave no answer in {_SECONDS} s", os.fsdecode(late.stdout or b""), ""
    status = f"was killed by signal {-done.returncode}" if done.returncode < 0 else f"exited with {done.returncode}"
    return status if done.returncode else "", os.fsdecode(done.stdout), os.fsdecode(done.stderr)


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def _release(version: str) -> list[str]:
    return re.findall(r"\d+", version)[:2]


def _software(facts: dict[str, Any], env: Mapping[str, str]) -> Iterator[Row]:
    torch = facts.get("torch") or _version("torch")
    versions = {"Python": platform.python_version(), "torch": torch}
    versions |= {name: _version(name) for name in ("lightning", "lightning-hpu")}
    yield Row("software", ", ".join(f"{name} {version or 'missing'}" for name, version in versions.items()))
    spec, stage, error = util.find_spec("habana_frameworks"), facts["stage"], facts.get("error")
    if stage == "torch":
        remedy = f"It loads the bridge. {_REINSTALL} Until then, PT_HPU_AUTOLOAD=0 lets torch import."
        yield Row("torch", f"`import torch` fails: {error}", remedy if spec else "Reinstall torch.")
    elif stage == "plugin":
        yield Row("plugin", f"`import lightning_hpu` fails: {error}", "Do as it says, or reinstall lightning-hpu.")
    if spec:
        yield from _bridge(facts, torch, spec.submodule_search_locations or (), env)
    elif facts.get("emulated"):
        yield Row("bridge", "emulated, on the CPU")
    elif stage == "done":
        remedy = "Use Intel's Gaudi container or installer; it is not on PyPI. Without a card: LIGHTNING_HPU_EMULATE=1."
        yield Row("bridge", "`habana_frameworks` is not installed", remedy)
    if "lazy" in facts:
        why = f"{MODE}={env[MODE]}" if MODE in env else "the bridge's default"
        yield Row("mode", f"lazy, for HPU graphs ({why})" if facts["lazy"] else f"eager, for torch.compile ({why})")
    if "recipes" in facts:
        yield Row("recipes", facts["recipes"])
    if _version("lightning-habana"):
        yield Row("software", "lightning-habana is installed too, and claims the same names", "Uninstall it.")


def _bridge(facts: dict[str, Any], torch: str, folders: Any, env: Mapping[str, str]) -> Iterator[Row]:
    name = f"habana-torch-plugin {_version('habana-torch-plugin')}".strip()
    if facts["stage"] == "bridge":
        yield Row("bridge", f"{name} fails to import: {facts['error']}", _REINSTALL)
    else:
        yield Row("bridge", name + (", not loaded" if facts["stage"] == "torch" else ""))
    for file in (Path(folder, "torch", "required_version.txt") for folder in folders):
        if file.is_file():
            needed = file.read_text().strip()
            remedy = "" if _release(needed) == _release(torch) else _REINSTALL
            yield Row("match", f"the bridge is built for torch {needed}, and torch is {torch}", remedy)
    kernels = [path for path in env.get(_KERNELS, "").split(":") if path]
    if not kernels or not all(map(os.path.exists, kernels)):
        cause = f"{_KERNELS} names a missing file" if kernels else f"{_KERNELS} is not set, as under a bare ssh"
        remedy = "Run `source /etc/profile.d/habanalabs.sh`, or start a login shell."
        yield Row("kernels", f"{cause}. Matrix products work, but attention fails with synStatus 26", remedy)
    if env.get(MODE, "0") != "0" and not torch.partition("+")[2].startswith(("git", "hpu")):
        yield Row("mode", "lazy mode needs the vendor's build of torch", f"Set {MODE}=0, or install that build.")


def _emulated_cards(facts: dict[str, Any]) -> tuple[list[Row], dict[str, bool]]:
    modules = {str(module): busy for module, busy in enumerate(facts["busy"])}
    return [_occupancy("emulated", modules)], modules


def _real_cards(facts: dict[str, Any], env: Mapping[str, str]) -> tuple[list[Row], dict[str, bool]]:
    """The rows, and for each module whether it is busy."""
    if not shutil.which("hl-smi"):
        if facts.get("cards"):
            return [Row("cards", f"{facts['cards']}; without `hl-smi`, whether they are free is unknown")], {}
        return [Row("driver", "`hl-smi` is missing, and no card is seen", f"Install the Gaudi software. {_DRIVER}")], {}
    status, output, errors = _run("hl-smi", "-Q", "module_id,name,driver_version,memory.used", "-f", "csv,noheader")
    table = [[cell.strip() for cell in row] for row in csv.reader(output.splitlines()) if len(row) == 4]
    if status or not table:
        said = without_secrets(errors or output, env).strip()[-200:]
        return [Row("driver", f"`hl-smi` {status or 'lists no card'}. {said}", _DRIVER)], {}
    driver, bridge = table[0][2], _version("habana-torch-plugin")
    differs = bridge and _release(driver) != _release(bridge)
    rows = [Row("driver", driver + f", but the bridge is {bridge}" * bool(differs), _SAME_RELEASE * bool(differs))]
    used = {row[0]: re.match(r"\d+", row[3]) for row in table}
    modules = {module: int(mib[0]) > _IDLE_MIB for module, mib in used.items() if mib}
    if silent := [module for module in used if module not in modules]:
        rows.append(Row("cards", f"no answer from module {','.join(silent)}", "See `dmesg`, and reload the driver."))
    if facts.get("cards") == 0:
        rows.append(Row("cards", "`hl-smi` sees cards, and the bridge sees none", _DRIVER))
    return [*rows, _occupancy(table[0][1], modules)], modules


def _occupancy(name: str, modules: dict[str, bool]) -> Row:
    free, busy = (",".join(sorted(m for m in modules if modules[m] == state)) for state in (False, True))
    remedy = "" if free else "A card serves one process. Wait, or end the one that `hl-smi` names if it is yours."
    return Row("cards", f"{len(modules)} {name}; free modules: {free or 'none'}; busy: {busy or 'none'}", remedy)


def _variables(modules: dict[str, bool], env: Mapping[str, str]) -> Iterator[Row]:
    shown = {name: env[name] for name in env if name in _KNOWN or env[name].lower() in _ON_OR_OFF}
    given = [f"{name}={shown.get(name, '(hidden)')}" for name in sorted(env) if name.startswith(_PREFIXES)]
    yield Row("variables", " ".join(given) or "none set")
    if env.get(MODE, "0") not in ("0", "1"):
        yield Row("variables", f"{MODE} is {env[MODE]!r}", "Set it to 0 for eager mode, or 1 for lazy mode.")
    for name in _LISTS:
        if name in env and not Path(env[name]).is_file():
            yield Row("variables", f"{name} names no file, so the default list applies", "Correct it, or unset it.")
        elif name in env and re.search(rb"[^\w\n]", Path(env[name]).read_bytes()):
            remedy = "Write one bare name a line, with Unix line ends."
            yield Row("variables", f"the bridge ignores the lines of {env[name]} with other characters", remedy)
    for name in (VISIBLE, MODULE):
        listed = [module.strip() for module in env[name].split(",")] if name in env else []
        if not all(map(str.isdecimal, listed)) or len(set(listed)) < len(listed):
            yield Row("variables", f"{name} is {env[name]!r}", "Give distinct module ids, as in 2,5, or unset it.")
        elif modules and (taken := [module for module in listed if modules.get(module, True)]):
            yield Row("variables", f"{name} names {','.join(taken)}: busy or absent", "Name free modules.")


def _late_settings(script: Path) -> Iterator[Row]:
    """The bridge reads its variables when it loads, which can be in `import torch`."""
    loads, sets = [], []
    for node in ast.walk(tree := ast.parse(script.read_bytes(), script)):
        if isinstance(node, ast.Import | ast.ImportFrom) and node in tree.body:
            names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [name.name for name in node.names]
            loads += [node.lineno] * any(name.startswith(_IMPORT_TORCH) for name in names)
        elif isinstance(node, ast.Assign | ast.Expr):
            sets += [(node.lineno, name) for name in _SETTING.findall(ast.unparse(node))]
    for line, name in sorted(sets):
        if loads and line > min(loads):
            remedy = f"Move it above line {min(loads)}, or set it in the shell."
            yield Row("too late", f"{script}:{line} sets {name} after the bridge may have loaded", remedy)


def run_alone() -> int:
    parser = argparse.ArgumentParser(prog="lightning-hpu doctor", description=__doc__)
    add_arguments(parser)
    try:
        return main(parser.parse_args(sys.argv[2:]))
    except (OSError, SyntaxError, ValueError) as error:
        print(f"lightning-hpu doctor: {error}", file=sys.stderr)
        return 2
