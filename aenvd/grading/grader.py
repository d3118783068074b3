"""Grades a sandbox: finds its changes, and runs a command on them in a throwaway copy of a trusted point."""

import base64
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

import trio
from attrs import Factory, define, evolve, frozen

from aenvd import metrics
from aenvd._util import linux
from aenvd._util.files import MIB
from aenvd._util.tasks import in_thread
from aenvd._util.validation import shown
from aenvd.errors import (
    Conflict,
    GuestError,
    GuestGone,
    InvalidRequest,
    NodeStalled,
    StorageError,
    TooLarge,
    Unauthenticated,
)
from aenvd.grading.carry import Carried, Carrier
from aenvd.grading.hidden_files import HiddenFiles, fetch_archive
from aenvd.grading.scope import Scope
from aenvd.node.diff.comparer.selection import is_within
from aenvd.node.diff.model import MAX_CHANGES, MAX_DIFF_BYTES, NOW, DiffRequest, DiffResult
from aenvd.node.diff.service import DiffService, UnreadableSandbox, check_on_root_disk
from aenvd.node.node import Node
from aenvd.sandbox.context import usage_of
from aenvd.sandbox.guest.run_state import STALLED, UNRESPONSIVE, RunEnding, RunReport, RunState
from aenvd.sandbox.guest.running_guest import RunningGuest, identity_variables
from aenvd.sandbox.guest.runs import RunSpec, find_run, start_run, wait_for_run
from aenvd.sandbox.guest.startup import run_startup
from aenvd.sandbox.instance.diagnosis import diagnose
from aenvd.sandbox.instance.disk_only import check_memory_can_run
from aenvd.sandbox.instance.identity import InstanceIdentity
from aenvd.sandbox.instance.restore import running_instance
from aenvd.sandbox.model import Point
from aenvd.sandbox.runs.model import ending_by
from aenvd.sandbox.sandbox import Sandbox
from aenvd.snap.format.manifest import Snapshot
from aenvd.vm.agent_client.link import GuestOsError, agent_timeout
from aenvd.vm.agent_client.processes import Output
from aenvd.vm.vmm.jail import VmmExited

COLLECT_LIMIT = 16 * MIB

_COLLECT_SECONDS = 60
_EXIT_SECONDS = 5  # when a guest dies, its connections may break this long before its VMM is seen to exit
_CANNOT_START = 126  # the status that `docker exec` gives


@frozen
class GradeSpec:
    id: str
    run: RunSpec
    since: str
    scope: Scope
    files: Mapping[str, str]
    archive: tuple[str, str] | None  # its ID, and the folder that it is unpacked in
    collect: tuple[str, ...]


@define
class Verdict:
    """It is filled in step by step, so that what is known survives the death of the grading VM."""

    carried: Carried = Factory(Carried)
    collected: dict[str, str | None] = Factory(dict)  # each file's content, in base64
    memory_lost_to: str | None = None  # why the sandbox's unsynced writes could not be graded
    state: RunState | None = None  # set once the command has been sent

    def report(self) -> RunReport:
        assert self.state
        return self.state.report()


async def _read_file(guest: RunningGuest, path: str, limit: int) -> bytes:
    content = bytearray()
    async with guest.files.download(path, 0, limit + 1) as download:
        while download.size <= limit and len(content) <= limit and (piece := await download.next()):
            content += piece
        if max(download.size, len(content)) > limit:
            raise TooLarge(f"a grade collects at most {COLLECT_LIMIT // MIB} MiB")
    return bytes(content)


async def _collect(guest: RunningGuest, verdict: Verdict) -> None:
    room = COLLECT_LIMIT
    with agent_timeout(_COLLECT_SECONDS):
        for path in verdict.collected:
            try:
                content = await _read_file(guest, path, room)
            except (GuestOsError, TooLarge) as error:
                verdict.carried.skipped[path] = (
                    f"it was not collected: {str(error).removeprefix(f'{path}: ')}"
                )
            else:
                verdict.collected[path], room = base64.b64encode(content).decode(), room - len(content)


async def _start(guest: RunningGuest, spec: GradeSpec, directory: str, verdict: Verdict) -> bool:
    """Returns False if the sandbox's own changes keep the command from starting. That fails the grade."""
    starting = start_run(guest, spec.id, spec.run)
    verdict.state = state = find_run(guest, spec.id)
    try:
        await starting
    except (InvalidRequest, GuestOsError) as error:
        if not any(is_within(directory, change.path) for change in verdict.carried.changes):
            raise
        state.add(Output(1, 0, f"{error}\n".encode(errors="replace")))
        state.end(RunEnding("exited", _CANNOT_START))
        return False
    return True


async def _grade_in(
    guest: RunningGuest,
    spec: GradeSpec,
    diff: DiffResult,
    hidden: HiddenFiles,
    trusted: Snapshot,
    verdict: Verdict,
) -> None:
    try:
        session = await guest.session(spec.run.user)
    except Unauthenticated as error:
        raise InvalidRequest(str(error)) from None
    carrier = Carrier(
        guest.files, spec.scope, await hidden.paths(guest.files), trusted.created_at.timestamp()
    )
    verdict.carried = carrier.carried
    with metrics.phase("carry"):
        await carrier.write_files(diff)
        await hidden.write(guest, session.account.owner)
        await carrier.write_links()
    for path, why in diff.comparison.not_comparable.items():
        if not why:
            verdict.carried.skipped[path] = "it exists neither in the sandbox nor at the trusted point"
    if await _start(guest, spec, session.resolve(spec.run.directory), verdict):
        await wait_for_run(guest, spec.id)
    assert verdict.state
    if not verdict.state.ending:
        raise GuestGone("the grading VM has stopped")
    await _collect(guest, verdict)


def _ending_after(error: Exception, oom_kills: int) -> RunEnding:
    if isinstance(error, NodeStalled):
        return STALLED
    if isinstance(error, GuestGone | GuestError):
        return UNRESPONSIVE
    return ending_by(diagnose(error, oom_kills)[0])


class Grader:
    def __init__(self, node: Node, diffs: DiffService) -> None:
        self._node, self._host, self._diffs = node, node.host, diffs

    async def _changes(self, sandbox: Sandbox, point: Point, request: DiffRequest) -> DiffResult:
        try:
            diff = await self._diffs.compare(sandbox, {request.before: point, NOW: None}, request)
        except UnreadableSandbox as error:
            raise Conflict(
                f"the sandbox's files cannot be read: {error}", reason="sandbox_unreadable"
            ) from None
        for path, link in diff.comparison.behind_links.items():
            raise InvalidRequest(
                f"paths has {shown(path)}, but {shown(link)} is a symlink at the trusted point; "
                "name its target"
            )
        if diff.comparison.truncated:
            raise TooLarge(
                f"a grade carries over at most {MAX_CHANGES} changes and {MAX_DIFF_BYTES // MIB} MiB, "
                "and each must be readable; narrow paths, or exclude more",
                reason="changes_too_large",
            )
        return diff

    @asynccontextmanager
    async def _grading_vm(self, team: str, id: str, trusted: Snapshot) -> AsyncIterator[RunningGuest]:
        """It has no network, no volumes and no services, and counts as one of its team's sandboxes."""
        node, identity = self._node, InstanceIdentity(id, offline=True)
        async with AsyncExitStack() as cleanup:
            lease = cleanup.enter_context(self._host.store.lease())
            lease.add(trusted.blobs())
            await cleanup.enter_async_context(node.context.starting(team, id, trusted))
            node.context.check_room(id)  # it skips the queue of starts, as the diffs pace the grades
            cleanup.callback(node.admission.release, id)
            with node.admission.admitting(id):
                instance = await cleanup.enter_async_context(
                    running_instance(self._host, node.vmm, trusted, lease, identity)
                )
            if trusted.startup:
                await run_startup(instance.guest, trusted.startup, self._host.config)
            yield instance.guest

    async def _run(
        self, team: str, spec: GradeSpec, diff: DiffResult, hidden: HiddenFiles, trusted: Snapshot
    ) -> Verdict:
        verdict, oom_kills = Verdict(collected=dict.fromkeys(spec.collect)), linux.oom_kill_count()
        try:
            async with self._grading_vm(team, spec.id, trusted) as guest:
                try:
                    await _grade_in(guest, spec, diff, hidden, trusted, verdict)
                except (GuestGone, GuestError):
                    await trio.sleep(_EXIT_SECONDS)  # if the VMM exits, its error takes this one's place
                    raise
            return verdict
        except (NodeStalled, VmmExited, StorageError, GuestGone, GuestError) as error:
            if not verdict.state:
                raise
            ending = _ending_after(error, oom_kills)
        # A command that had ended keeps its ending only if no file that it was to leave has been lost.
        if spec.collect and verdict.state.ending not in (RunEnding("timeout"), STALLED):
            verdict.state.ending = None
        verdict.state.end(ending)
        return verdict

    async def grade(self, sandbox: Sandbox, spec: GradeSpec) -> Verdict:
        """This changes nothing, so it may be cancelled at any moment."""
        node, record = self._node.for_team(sandbox.team), sandbox.record
        host = node.host
        if spec.since in (NOW, sandbox.id):
            raise InvalidRequest(
                "from must be an earlier point, since the sandbox as it is now is not trusted"
            )
        for path in spec.scope.tops:
            check_on_root_disk(sandbox, path)
        request = DiffRequest(
            spec.since, NOW, spec.scope.tops, "files", any_point=True, exclude=spec.scope.patterns
        )
        variables = identity_variables(spec.id, record.options.template_id)
        spec = evolve(spec, run=evolve(spec.run, environment={**variables, **spec.run.environment}))
        async with AsyncExitStack() as held:
            hidden = HiddenFiles(spec.files)
            if spec.archive:
                folder = await held.enter_async_context(host.vms.staging.scratch())
                archive = await in_thread(fetch_archive, host.store.uploads, spec.archive[0], folder)
                hidden = HiddenFiles(spec.files, archive, spec.archive[1])
            point = await self._diffs.keep_point(sandbox, spec.since, request, held)
            assert point
            assert point.content
            trusted = evolve(point.content, defaults=record.snapshot.defaults)
            check_memory_can_run(trusted, node.vmm)
            node.context.refuse_early()
            await held.enter_async_context(node.quotas.reserving(node.team, spec.id, usage_of(trusted)))
            diff = await self._changes(sandbox, point, request)
            lost_to = (
                stop.cause if sandbox.record.memory_lost and (stop := sandbox.record.last_stop) else None
            )
            with metrics.operation("grade"):
                verdict = await self._run(node.team, spec, diff, hidden, trusted)
                return evolve(verdict, memory_lost_to=lost_to)
