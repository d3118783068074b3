"""The table of commands. A command's module is imported only to run it, which keeps `--help` quick."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

import click

from aenvd import __version__
from aenvd.cli.parsing import server_options

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class Entry(NamedTuple):
    names: str  # its own, and then any alias
    place: str  # below aenvd.cli.commands
    summary: str


SECTIONS = {
    "Sandboxes": [
        Entry("start", "launch:start", "Start a sandbox, and open a shell in it"),
        Entry("run", "launch:run", "Run a command in a new sandbox, and then remove it"),
        Entry("list, ls", "sandboxes:list_all", "List sandboxes"),
        Entry("pause", "sandboxes:pause", "Pause sandboxes"),
        Entry("resume", "sandboxes:resume", "Resume paused sandboxes"),
        Entry("timeout", "sandboxes:set_timeout", "Set how much longer sandboxes run"),
        Entry("delete, rm", "sandboxes:delete", "Delete sandboxes"),
    ],
    "Inside a sandbox": [
        Entry("connect, cn", "shells:connect", "Open a shell"),
        Entry("exec", "shells:execute", "Run a command"),
        Entry("upload", "transfers:upload", "Copy a file or a tree in"),
        Entry("download", "transfers:download", "Copy a file or a tree out"),
        Entry("port-forward", "ports:port_forward", "Reach its TCP ports from this machine"),
        Entry("logs", "logs:logs", "Show its events, or its serial console"),
    ],
    "Branching": [
        Entry("fork", "branching:fork", "Copy a sandbox, with its running processes"),
        Entry("checkpoint", "branching:checkpoint", "Mark a point to come back to; list and delete them"),
        Entry("rollback", "branching:rollback", "Take a sandbox back to a checkpoint"),
        Entry("diff", "history:diff", "Show the files that changed between two points"),
        Entry("tree", "history:tree", "Draw a sandbox's checkpoints and forks"),
    ],
    "Templates": [
        Entry("pull", "builds:pull", "Make a template from an image"),
        Entry("build", "builds:build", "Make a template from a Dockerfile"),
        Entry("template, templates", "templates:template", "List, watch and delete templates"),
        Entry("snapshot, snap", "templates:snapshot", "Save a sandbox as a template; list snapshots"),
    ],
    "Server": [
        Entry("auth", "auth:auth", "Check and save the server's URL and API key"),
        Entry("node, nodes", "nodes:node", "Show and drain the server's nodes"),
        Entry("move", "nodes:move", "Move sandboxes to another node of a cluster"),
    ],
}
_SHOWN = [entry for entries in SECTIONS.values() for entry in entries]
_PLACES = {name: entry.place for entry in _SHOWN for name in entry.names.split(", ")}
_PLACES["completion"] = "completion:completion"


class _Root(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_PLACES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _PLACES:
            module, _, name = _PLACES[cmd_name].partition(":")
            command: click.Command = getattr(import_module(f"aenvd.cli.commands.{module}"), name)
            return command
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        from difflib import get_close_matches

        guesses = "".join(f" (did you mean {each!r}?)" for each in get_close_matches(cmd_name, _PLACES, 1))
        raise click.UsageError(f"No such command {cmd_name!r}{guesses}", ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(len(entry.names) for entry in _SHOWN)
        for title, entries in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(entry.names.ljust(width), entry.summary) for entry in entries])
        click.Command.format_options(self, ctx, formatter)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        named = ((entry.names.partition(",")[0], entry.summary) for entry in _SHOWN)
        commands = [CompletionItem(name, help=help) for name, help in named if name.startswith(incomplete)]
        return commands + click.Command.shell_complete(self, ctx, incomplete)


@click.group(
    cls=_Root,
    params=server_options(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Any unique prefix of an ID will do. `aenv COMMAND --help` has each command's options.",
)
@click.version_option(__version__, "-V", "--version", message="aenv %(version)s")
def aenv() -> None:
    """Start, use and branch microVM sandboxes on an aenvd server."""
