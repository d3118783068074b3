"""`aenv node`."""

import click

from aenvd.cli import options
from aenvd.cli.api import Json, server
from aenvd.cli.output import Columns, in_units, print_list
from aenvd.cli.parsing import Group


def _cpu(node: Json) -> str | None:
    use = node.get("metrics")
    return f"{use['cpuPercent']}% of {use['cpuCount']}" if use else None


def _memory(node: Json) -> str | None:
    use = node.get("metrics")
    return f"{in_units(use['memoryUsedBytes'])} of {in_units(use['memoryTotalBytes'])}" if use else None


_COLUMNS: Columns = {
    "NODE ID": "id",
    "STATUS": "status",
    "RUNNING": "sandboxCount",
    "PAUSED": "sandboxPausedCount",
    "CPU": _cpu,
    "MEMORY": _memory,
    "VMM": "vmm",
    "VERSION": "version",
}


@click.group(cls=Group)
def node() -> None:
    """Show the server's nodes."""


@node.command("list")
@options.listing
def list_all(output: str | None, quiet: bool) -> None:
    """List nodes, with their load."""
    print_list(server().pages("/nodes"), _COLUMNS, output, "id" if quiet else None)
