"""A runner's process. Its argument is its socket to the daemon, and its standard input a `RunnerSetup`."""

import json
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import trio

from aenvd._util import serialization
from aenvd._util.background_jobs import every
from aenvd._util.channel import Channel, accept_from, listen_at
from aenvd._util.files import reserve_descriptors
from aenvd._util.heap import keep_heap_small
from aenvd._util.tasks import allow_many_threads, background, keep_running
from aenvd.errors import AenvError
from aenvd.host.claim import HostClaim, claim_host
from aenvd.host.process_folders import ProcessFolder
from aenvd.host.resources import open_host
from aenvd.log import configure_logs, log
from aenvd.proxy.relay import Proxy
from aenvd.proxy.server.connections import open_http_server
from aenvd.proxy.upstream import UpstreamPool
from aenvd.runner.daemon_connection import DaemonConnection
from aenvd.runner.service import RunnerService
from aenvd.runner.traffic import Traffic
from aenvd.sandbox.runners.messages import RunnerSetup
from aenvd.snap.store.lease_reports import ReportedLeases

# Descriptors kept in reserve, so that a runner that has run out can still pause its sandboxes at shutdown.
# These are enough for the first few pauses, and each pause frees more.
_DESCRIPTORS_FOR_SHUTDOWN = 32
_FLUSH_SECONDS = 5


async def _accept_daemons(
    listener: trio.socket.SocketType, service: RunnerService, tasks: trio.Nursery
) -> None:
    while True:
        tasks.start_soon(service.serve_daemon, await accept_from(listener))


async def _answer_signals(signals: AsyncIterator[int], service: RunnerService) -> None:
    async for _ in signals:
        await service.stop_if_orphaned()


async def _run(setup: RunnerSetup, claim: HostClaim, first: Channel) -> None:
    allow_many_threads()
    config, leases, upstreams = setup.config, ReportedLeases(), UpstreamPool()
    daemon = DaemonConnection(leases)
    with (
        trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals,
        reserve_descriptors(_DESCRIPTORS_FOR_SHUTDOWN) as reserve,
        listen_at(claim.folder.socket) as listener,
    ):
        async with (
            open_host(config, claim, setup.kit, leases) as host,
            host.pools.refilling(config.pool.firecracker.fill_concurrency),
            background() as tasks,
            AsyncExitStack() as opened,
        ):
            traffic = Traffic(host, daemon, Proxy(setup.secrets.api_key, upstreams), setup.secrets)
            http = await opened.enter_async_context(open_http_server(traffic.routing, config.max_connections))
            service = RunnerService(host, daemon, traffic, http, reserve, tasks)
            service.load_certificate(config.tls)
            tasks.start_soon(keep_running, upstreams.keep_closing_idle)
            tasks.start_soon(keep_running, host.store.sweeper.keep_sweeping)
            tasks.start_soon(every, 1, host.vms.vmm_pool.remove_leftovers)
            tasks.start_soon(_answer_signals, signals, service)
            tasks.start_soon(keep_running, _accept_daemons, listener, service, tasks)
            tasks.start_soon(service.serve_daemon, first, True)
            await service.should_exit.wait()
            with trio.move_on_after(_FLUSH_SECONDS):
                await daemon.flush()


def main() -> None:
    setup = serialization.from_plain(RunnerSetup, json.load(sys.stdin))
    config, first = setup.config, Channel(socket.socket(fileno=int(sys.argv[1])))
    configure_logs(config.log.format, config.log.level)
    try:
        with claim_host(config, ProcessFolder(config, setup.folder)) as claim:
            keep_heap_small()
            trio.run(_run, setup, claim, first)
    except (AenvError, OSError) as error:
        log.error("a runner failed", error=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
