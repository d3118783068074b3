"""Click's commands, with aliases, the server's flags on every one, and command lines to pass on."""

from typing import Any

import click

URL_FLAG, KEY_FLAG = "aenv.url", "aenv.api_key"
_ALIASES = {"ls": "list", "rm": "delete"}


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta[f"aenv.{option.name}"] = value


def server_options() -> list[click.Parameter]:
    helps = {
        "--url": ("URL", "The server. Default: $AENV_URL, or what `aenv auth` saved."),
        "--api-key": ("KEY", "Its key. Default: $AENV_API_KEY, or what was saved."),
    }
    return [
        click.Option([flag], metavar=metavar, help=help, expose_value=False, callback=_remember)
        for flag, (metavar, help) in helps.items()
    ]


class Command(click.Command):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params += server_options()


class Launcher(Command):
    """For `TARGET COMMAND...`. From the command's first word on, nothing is an option of ours."""

    def _wants_value(self, word: str) -> bool:
        options = [each for each in self.params if isinstance(each, click.Option)]
        flags = (name for each in options if each.is_flag for name in (*each.opts, *each.secondary_opts))
        letters = "".join(name[1] for name in flags if len(name) == 2)
        last = word if word.startswith("--") else "-" + word[1:].lstrip(letters)
        return any(last in each.opts for each in options if not each.is_flag)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at, has_target = 0, False
        while at < len(args) and args[at] != "--":
            if args[at].startswith("-"):
                at += self._wants_value(args[at])
            elif has_target:
                return super().parse_args(ctx, [*args[:at], "--", *args[at:]])
            else:
                has_target = True
            at += 1
        return super().parse_args(ctx, args)


class Group(click.Group):
    command_class = Command

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, _ALIASES.get(cmd_name, cmd_name))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        short = {name: f"{name}, {alias}" for alias, name in _ALIASES.items()}
        with formatter.section("Commands"):
            formatter.write_dl(
                [(short.get(name, name), each.get_short_help_str(70)) for name, each in self.commands.items()]
            )


class CreatingGroup(Group):
    """With no subcommand it means `create`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in ctx.help_option_names and not self.get_command(ctx, args[0]):
            args = ["create", *args]
        return super().parse_args(ctx, args)
