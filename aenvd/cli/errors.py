"""What ends a command, and how that is told."""

import click


class Failure(Exception):
    """Its text names the cause and, where there is one, the cure."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class NoService(Failure):
    """The server is out of reach or refuses the key, so the next request would fail too."""


class Refused(Failure):
    """The server's answer to one request."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Terminated(BaseException):
    """What KeyboardInterrupt is to SIGINT, for the other signals that ask a program to end."""

    def __init__(self, number: int) -> None:
        self.number = number


def printable(text: str, keep: str = "") -> str:
    """With nothing in it that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)


def complain(message: object) -> None:
    click.echo(f"aenv: {printable(str(message))}", err=True)


def warn(message: str) -> None:
    complain(f"warning: {message}")
