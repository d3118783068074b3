"""Starts a run's command in a guest, and waits for its end."""

import base64
import math
from collections.abc import Awaitable, Mapping
from contextlib import ExitStack, suppress
from functools import partial

import trio
from attrs import Factory, evolve, frozen

from aenvd._util import serialization
from aenvd._util.files import MIB
from aenvd._util.tasks import despite_cancellation
from aenvd.errors import AenvError, GuestError, GuestGone, InvalidRequest, NotFound, Unauthenticated
from aenvd.sandbox.guest.run_state import (
    INTERRUPTED,
    UNRESPONSIVE,
    HeadAndTail,
    RunEnding,
    RunReport,
    RunState,
)
from aenvd.sandbox.guest.running_guest import RunningGuest, UserSession, in_shell
from aenvd.vm.agent_client.link import GuestOsError

DEFAULT_OUTPUT_BYTES, MAX_OUTPUT_BYTES = MIB, 4 * MIB

# When a guest dies, its connections may break this long before its VMM is seen to exit.
_EXIT_SECONDS, _EXIT_POLL_SECONDS = 5, 0.02
_CLEAN_UP_SECONDS = 2


@frozen
class RunSpec:
    script: str
    directory: str = ""
    user: str | None = None
    environment: Mapping[str, str] = Factory(dict)
    input: str | None = None  # in base64
    timeout: float | None = None
    max_output: int = DEFAULT_OUTPUT_BYTES  # for each stream


async def _spawn(run: RunState, spec: RunSpec, session: UserSession) -> None:
    guest, script = session.guest, spec.script
    # The input is a file, since a pause in the middle of feeding a pipe would leave unknown how much it took.
    if run.input_path:
        async with guest.files.upload(run.input_path, session.account.owner) as file:
            await file.write(base64.b64decode(spec.input or ""))
        await guest.files.set_metadata(run.input_path, session.account.owner, 0o600, 0)
        script = f"exec <{run.input_path} || exit 126; {script}"
    program, *arguments = in_shell(script)
    config = {"cmd": program, "args": arguments, "envs": spec.environment, "cwd": spec.directory or None}
    command = evolve(
        session.command(in_shell(script), spec.directory, spec.environment),
        lifetime_ms=math.ceil(1000 * (spec.timeout or 0)),
        supervised=True,
        label=serialization.to_json({"config": config}).encode(),  # the form in which envd lists a command
    )
    try:
        async with guest.commands.start(partial(session.spawn, command), None, spec.script, run=run):
            pass
    except GuestOsError as error:
        raise await session.why_not_started(command, error) from None


async def _remove_input(guest: RunningGuest, run: RunState) -> None:
    if path := run.input_path:
        with suppress(AenvError), trio.move_on_after(_CLEAN_UP_SECONDS):
            await guest.files.remove(path)
            run.input_path = None


async def _finish_start(guest: RunningGuest, id: str, spec: RunSpec, starting: ExitStack) -> None:
    run = guest.commands.runs[id]
    try:
        with starting, trio.move_on_at(run.deadline):
            await guest.in_session(spec.user, partial(_spawn, run, spec))
    except (GuestGone, GuestError) as error:  # the command may have started
        run.cut_off(error)
    except Exception as error:
        run.cut_off(error)
        del guest.commands.runs[id]
        await despite_cancellation(_remove_input(guest, run))
        raise InvalidRequest(str(error)) if isinstance(error, Unauthenticated) else error from None


def start_run(guest: RunningGuest, id: str, spec: RunSpec) -> Awaitable[None]:
    """The run exists once this returns. Awaiting the result raises only if its command never started."""
    streams = (HeadAndTail(spec.max_output), HeadAndTail(spec.max_output))
    input_path = None if spec.input is None else f"/dev/shm/.aenv-stdin-{id}"
    guest.commands.add_run(id, RunState(spec.timeout, streams, input_path))
    (starting := ExitStack()).enter_context(guest.commands.starting_runs.one())
    return _finish_start(guest, id, spec, starting)


def ending_after(error: Exception | None) -> RunEnding:
    """The ending of a run that `error` has cut off from a guest that is still running."""
    is_guests = isinstance(error, GuestError | GuestOsError | InvalidRequest)
    return UNRESPONSIVE if is_guests else RunEnding("platform", cause=INTERRUPTED)


def find_run(guest: RunningGuest, id: str) -> RunState:
    if not (run := guest.commands.runs.get(id)):
        raise NotFound(f"this instance has no run {id}")
    return run


async def wait_for_run(guest: RunningGuest, id: str) -> RunReport:
    """Wait until the run ends. If its instance ends first, the report has no ending."""
    run = find_run(guest, id)
    with trio.move_on_at(run.deadline) as waiting:
        await run.is_over.wait()
    find_run(guest, id)  # raises if its start has been refused meanwhile
    if waiting.cancelled_caught:
        run.end(RunEnding("timeout"))
    elif run.ending:
        await _remove_input(guest, run)
    else:
        with trio.move_on_after(_EXIT_SECONDS):
            while not guest.link.closed:  # noqa: ASYNC110
                await trio.sleep(_EXIT_POLL_SECONDS)
        if not guest.link.closed:
            run.end(ending_after(run.failure))
    return run.report()
