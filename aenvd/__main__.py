"""The `aenvd` command."""

import argparse
import os
import sys
from pathlib import Path

from aenvd import __version__, daemon, doctor
from aenvd.config import Config, api_key, load_config
from aenvd.errors import AenvError
from aenvd.image.interpreter.template import build_template
from aenvd.image.kit import set_up
from aenvd.log import configure_logs

_SYSTEM_PATH = ("/usr/local/sbin", "/usr/sbin", "/sbin", "/usr/bin", "/bin")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="aenvd", description="Self-hosted microVM sandboxes for AI agents.")
    parser.add_argument("--version", action="version", version=f"aenvd {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summaries = {
        "setup": "build the guest kit, after which serve needs no network",
        "serve": "run a node",
        "doctor": "report what this host can do, and how to fix what it cannot",
        "code-interpreter": "build the template that E2B's code interpreter uses, on a running daemon",
    }
    for name, summary in summaries.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--config", type=Path, metavar="FILE", help="default: $AENV_CONFIG_PATH")
        if name == "serve":
            help = "once ready, print the E2B SDKs' variables, API key included"
            command.add_argument("--print-exports", action="store_true", help=help)
    return parser


def _report(config: Config) -> int:
    findings = list(doctor.examine(config))
    width = max(len(finding.subject) for finding in findings)
    for verdict, subject, message in findings:
        print(f"{verdict:<4}  {subject:<{width}}  {message}")
    return int(any(finding.verdict == "fail" for finding in findings))


def _run(arguments: argparse.Namespace) -> int:
    doctor.require_root()
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), *_SYSTEM_PATH])
    config = load_config(os.environ, arguments.config)
    configure_logs(config.log.format, config.log.level)
    if arguments.command == "doctor":
        return _report(config)
    if arguments.command == "setup":
        print(f"The guest kit is ready in {set_up(config).folder}", file=sys.stderr)
    elif arguments.command == "code-interpreter":
        build_template(config, api_key(config, os.environ))
    else:
        daemon.serve(config, print_exports=arguments.print_exports)
    return 0


def main() -> None:
    try:
        sys.exit(_run(_parser().parse_args()))
    except (AenvError, OSError) as error:
        sys.exit(f"aenvd: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
