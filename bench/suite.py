"""Measures each operation beside its baseline. docs/performance.md has the method."""

import argparse
import json
import os
import platform
import re
import sys
from pathlib import Path

from aenvd import linux
from bench import branches, captures, cluster, command_line, density, disks, proxies, starts
from bench.rows import table
from bench.setting import open_bench

MEASURES = {
    each.__name__: each
    for each in (
        starts.creates,
        starts.resumes,
        captures.pauses,
        captures.after_writes,
        captures.chains,
        branches.checkpoints,
        branches.rollouts,
        starts.commands,
        command_line.aenv_help,
        disks.disks,
        proxies.proxies,
        density.idle,
        density.after_work,
        density.after_turns,
        density.many_paused,
        cluster.scheduler,
        cluster.two_nodes,
    )
}


def _hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpus, memory = len(os.sched_getaffinity(0)), linux.memory_total() / (1 << 30)
    return (
        f"{cpus} x {model[1] if model else platform.machine()}, {memory:.0f} GiB, Linux {platform.release()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser("bench/run", description=__doc__, epilog="AENV_VMM chooses the VMM.")
    parser.add_argument(
        "--json", metavar="FILE", type=argparse.FileType("w"), help="also write the rows here"
    )
    parser.add_argument(
        "--only", nargs="+", choices=MEASURES, default=MEASURES, metavar="NAME", help=", ".join(MEASURES)
    )
    parser.add_argument("--tiny", action="store_true", help="check that it works; the figures mean nothing")
    arguments, rows = parser.parse_args(), []
    if os.geteuid():
        parser.exit(1, "bench/run: this needs root; run it with sudo\n")
    with open_bench(tiny=arguments.tiny) as bench:
        for name in arguments.only:
            for row in MEASURES[name](bench):
                print(" ".join(row.cells()), file=sys.stderr, flush=True)
                rows.append(row)
    emulated = " Its guests are emulated, so no time here says anything about KVM." * ("tcg" in bench.vmm)
    print(f"{bench.vmm}, {bench.guest_mib} MiB guests, on {_hardware()}.{emulated}\n\n{table(rows)}")
    if arguments.json:
        with arguments.json as file:
            json.dump([row.as_json() for row in rows], file, indent=1)


if __name__ == "__main__":
    main()
