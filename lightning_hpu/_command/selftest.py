"""Test the emulator's assumptions, and each strategy, precision and switch, on this host's cards. Write a report."""

import argparse
import os
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from lightning_hpu._command import doctor
from lightning_hpu._core import settings
from lightning_hpu._selftest import assumptions, collectives, faults, fixes, kernels, trainings  # noqa: F401
from lightning_hpu._selftest.cases import BOTH, START, Case, Outcome, run_case

_LINES_OF_OUTPUT = 60

Result = tuple[Case, str, Outcome]


def all_cases() -> list[Case]:
    """Importing the other modules has added theirs to the assumptions."""
    return [*assumptions.CASES, *fixes.CASES, *trainings.cases()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    settings.add_arguments(parser, with_config=False)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="cases whose names contain any of these"
    )
    parser.add_argument("--list", action="store_true", help="list the cases, and run none")
    parser.add_argument("--report", type=Path, default=Path("lightning-hpu-selftest.md"), help="default: %(default)s")
    parser.epilog = "Without --lazy or --eager, both modes are tested. Exit status: 1 if a case fails."


def main(arguments: argparse.Namespace) -> int:
    modes = [BOTH[int(arguments.mode)]] if arguments.mode else BOTH
    cases = [case for case in all_cases() if any(text in case.name for text in arguments.only)]
    cases = [case for case in cases if set(case.modes) & set(modes)]
    if not cases:
        raise ValueError(f"No case in {' or '.join(modes)} mode has a name with {arguments.only}. See --list.")
    if arguments.list:
        print("\n".join(f"{case.name:32} {case.claim}" for case in cases))
        return 0
    environment = settings.environment(arguments, os.environ)
    emulated = environment.get("LIGHTNING_HPU_EMULATE", "").strip() not in ("", "0")
    if not emulated and not find_spec("habana_frameworks"):
        raise ValueError(
            "There is no Gaudi bridge here; see `lightning-hpu doctor`. To test the emulator: --emulate 2."
        )
    title = "Self-test of lightning_hpu on " + ("EMULATED cards" if emulated else "real cards")
    with arguments.report.open("w", encoding="utf-8") as report:  # opened first: a bad path must not waste the run
        host = doctor.as_text(doctor.examine(environment))
        print(f"{title}\n{host}\n")
        results: list[Result] = []
        try:
            for mode in modes:
                _run_mode(cases, mode, environment, results)
        finally:
            report.write(_markdown(title, host, results))
    print(f"\n{_summary(results)} The report is {arguments.report}.")
    return int(any(outcome.status == "FAILED" for _, _, outcome in results))


def _run_mode(cases: list[Case], mode: str, environment: dict[str, str], results: list[Result]) -> None:
    def record(case: Case, outcome: Outcome) -> None:
        remark, output = (doctor.without_secrets(text, environment) for text in (outcome.remark, outcome.output))
        outcome = Outcome(outcome.status, remark, output)
        results.append((case, mode, outcome))
        print(f"{outcome.status:8}{mode:6}{case.name:32} {_first_line(outcome.remark)}".rstrip(), flush=True)

    start = run_case(START, mode, environment, cards=1)
    if start.status != "passed":
        record(START, start)
        return
    for case in cases:
        if mode in case.modes:
            record(case, run_case(case, mode, environment, cards=int(start.remark)))


def _first_line(text: str) -> str:
    return text.partition("\n")[0][:160]


def _summary(results: list[Result]) -> str:
    counts = Counter(outcome.status for _, _, outcome in results)
    return ", ".join(f"{counts[status]} {status.lower()}" for status in ("passed", "FAILED", "skipped")) + "."


def _markdown(title: str, host: str, results: list[Result]) -> str:
    lines = [f"# {title}", "", _summary(results), "", "```", host, "```", ""]
    lines += ["| case | mode | result | remark |", "|---|---|---|---|"]
    for case, mode, outcome in results:
        remark = _first_line(outcome.remark).replace("|", r"\|")
        lines.append(f"| {case.name} | {mode} | {outcome.status} | {remark} |")
    for case, mode, outcome in results:
        if outcome.status == "FAILED":
            output = outcome.output.splitlines()[-_LINES_OF_OUTPUT:]
            lines += ["", f"## {case.name}, {mode}", "", case.claim, "", "````", outcome.remark, "", *output, "````"]
    return "\n".join([*lines, ""])
