"""Measures each operation beside its baseline. docs/performance.md has the method."""

import argparse
import importlib
import json
import os
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TextIO

from bench.harness.environment import BEFORE_HISTORY, Bench, open_bench
from bench.harness.heading import heading
from bench.harness.rows import Row, table
from bench.measures import quick
from tests.support.daemon import NO_SPARE_SANDBOXES
from tests.support.prepare import IN_LAB

# Each key is a function's name, and its value names that function's module. A module is imported only when
# needed: some need the tests' packages, which the lab is slow to import. Measures that share a daemon are
# listed together.
_LAB_MEASURES = {
    "creates": "starts",
    "resumes": "starts",
    "pauses": "captures",
    "stalls": "captures",
    "disks": "disks",
    "waiting_reads": "waiting_reads",
    "shared_memory": "sharing",
    "shared_image": "sharing",
}
_MEASURES = _LAB_MEASURES | {
    "after_writes": "captures",
    "commands": "starts",
    "neighbours": "neighbours",
    "chains": "captures",
    "checkpoints": "branches",
    "durable_stalls": "branches",
    "rollouts": "branches",
    "runs": "grades",
    "grades": "grades",
    "images_by_name": "builds",
    "rebuilds": "builds",
    "compose_creates": "builds",
    "many_teams": "teams",
    "aenv_help": "command_line",
    "proxies": "proxies",
    "services": "services",
    "secrets": "secrets",
    "idle": "density",
    "after_work": "density",
    "after_turns": "density",
    "paused_memory": "density",
    "many_paused": "density",
    "serial_cpu": "processes",
    "history_cpu": "processes",
    "cpu_of_use": "processes",
    "hundred_running": "processes",
    "thousand_running": "processes",
    "scheduler": "cluster",
    "two_nodes": "cluster",
}
_AGAINST_FIRST_RELEASE = {"cpu_of_use", "hundred_running"}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "bench/run",
        description=__doc__,
        epilog="AENV_VMM chooses the VMM, except with --lab.",
        allow_abbrev=False,
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--lab",
        action="store_true",
        help="the targets for Firecracker with ublk: on this host if it can, or else in the emulated lab",
    )
    mode.add_argument(
        "--quick", action="store_true", help="absolute times and memory, in under 3 minutes, for a report"
    )
    parser.add_argument(
        "--json", metavar="FILE", type=argparse.FileType("w"), help="also write the rows here"
    )
    parser.add_argument("--only", nargs="+", choices=_MEASURES, metavar="NAME", help=", ".join(_MEASURES))
    parser.add_argument(
        "--guest-mib", type=int, metavar="MIB", help="the guests' memory: 1024, or 256 in the emulated lab"
    )
    parser.add_argument("--tiny", action="store_true", help="check that it works; the figures mean nothing")
    arguments = parser.parse_args()
    if arguments.quick and arguments.only:
        parser.error("--quick has no parts for --only to choose")
    if os.geteuid():
        parser.exit(1, "bench/run: this needs root; run it with sudo\n")
    return arguments


def _progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _report(bench: Bench, text: str, rows: Sequence[Row | quick.Figure], json_file: TextIO | None) -> None:
    print(f"{heading(bench)}\n\n{text}")
    if json_file:
        json.dump([row.as_json() for row in rows], json_file, indent=1)


def _run_measures(bench: Bench, names: Sequence[str], json_file: TextIO | None) -> bool:
    """Run the measures and print their rows, going on past any that fails. Returns whether all succeeded."""
    rows, failed = [], []
    for name in names:
        began = time.monotonic()
        try:
            for row in getattr(importlib.import_module(f"bench.measures.{_MEASURES[name]}"), name)(bench):
                _progress("\n    ".join([" ".join(row.cells()), *row.notes]))
                rows.append(row)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        _progress(f"({name} took {time.monotonic() - began:.0f} s)")
    missing = f"\n\nThese failed, so rows are missing: {', '.join(failed)}" if failed else ""
    _report(bench, table(rows) + missing, rows, json_file)
    return not failed


def _run_quick(bench: Bench, json_file: TextIO | None) -> None:
    figures = []
    for figure in quick.measure(bench):
        _progress(" ".join(figure.cells()))
        figures.append(figure)
    _report(bench, quick.table(figures), figures, json_file)


def _run(arguments: argparse.Namespace) -> bool:
    names = arguments.only or list(_LAB_MEASURES if arguments.lab else _MEASURES)
    if arguments.lab and not IN_LAB:
        from bench.harness import in_lab  # imported late, because it needs the tests' packages

        if in_lab.is_needed():
            options = ["--lab", "--only", *names]
            options += ["--tiny"] if arguments.tiny else []
            options += [f"--guest-mib={arguments.guest_mib}"] if arguments.guest_mib else []
            return in_lab.run_suite(options, arguments.json)
    vmm, device = ("firecracker", "ublk") if arguments.lab else (os.environ.get("AENV_VMM", "auto"), "auto")
    first_node = {} if names[0] == "creates" else NO_SPARE_SANDBOXES  # --quick begins with creates too
    with open_bench(
        tiny=arguments.tiny,
        vmm=vmm,
        block_device=device,
        guest_mib=arguments.guest_mib,
        first_node=first_node,
        with_first_release=not arguments.quick and not _AGAINST_FIRST_RELEASE.isdisjoint(names),
        other_commits=[BEFORE_HISTORY] if "history_cpu" in names and not arguments.quick else [],
    ) as bench:
        if arguments.quick:
            _run_quick(bench, arguments.json)
            return True
        return _run_measures(bench, names, arguments.json)


def main() -> None:
    arguments = _parse_arguments()
    with arguments.json or nullcontext():
        sys.exit(0 if _run(arguments) else 1)


if __name__ == "__main__":
    main()
