"""The API client, tested against a real Firecracker that starts no guest and so needs no KVM."""

import signal
import subprocess
from functools import partial

import pytest
import trio

from aenvd._util.tasks import background
from aenvd.errors import VmError
from aenvd.vm.vmm.firecracker_api import FirecrackerApi
from tests.support.prepare import FIRECRACKER, IS_X86


@pytest.mark.skipif(not IS_X86, reason="the tests' Firecracker is for x86-64")
async def test_a_cancelled_request_is_carried_out_and_no_unanswered_one_spoils_the_next(tmp_path):
    command = [FIRECRACKER / "firecracker", "--api-sock", tmp_path / "api"]
    async with background() as tasks:
        process = await tasks.start(partial(trio.run_process, command, stdout=subprocess.DEVNULL))
        api = await FirecrackerApi.connect(tmp_path / "api")
        for size in (256, 512):
            process.send_signal(signal.SIGSTOP)
            with trio.move_on_after(0.1) as waiting:
                await api.request("PUT", "/machine-config", vcpu_count=1, mem_size_mib=size)
            process.send_signal(signal.SIGCONT)
            assert waiting.cancelled_caught
            assert (await api.request("GET", "/machine-config"))["mem_size_mib"] == size
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(VmError, match="did not answer GET /version"):
            await api.request_within(0.1, "GET", "/version")
        process.send_signal(signal.SIGCONT)
        assert (await api.request("GET", "/machine-config"))["mem_size_mib"] == 512
        await api.stream.aclose()
