"""How long the host keeps a VMM's threads from running."""

from contextlib import suppress
from pathlib import Path

from attrs import Factory, frozen

from aenvd.vm.vmm.task_stat import TaskStat

_GONE = (FileNotFoundError, ProcessLookupError)


@frozen
class _Thread:
    cpu_wait: float = 0  # its seconds in a run queue so far
    major_faults: int = 0
    is_blocked: bool = False

    @classmethod
    def read(cls, folder: Path) -> "_Thread":
        task = TaskStat.read(folder)
        cpu_wait = int((folder / "schedstat").read_bytes().split()[1]) / 1e9
        return cls(cpu_wait, task.major_faults, task.is_blocked)

    def seconds_since(self, earlier: "_Thread", interval: float) -> float:
        # A thread also blocks on its guest's own disk requests, but those cause no major faults.
        is_paging = self.is_blocked and self.major_faults > earlier.major_faults
        return interval if is_paging else self.cpu_wait - earlier.cpu_wait


@frozen
class ThreadWaits:
    """One reading of a process's threads."""

    _by_id: dict[str, _Thread] = Factory(dict)

    @classmethod
    def of(cls, pid: int) -> "ThreadWaits":
        by_id = {}
        with suppress(*_GONE):
            for folder in Path(f"/proc/{pid}/task").iterdir():
                with suppress(*_GONE):
                    by_id[folder.name] = _Thread.read(folder)
        return cls(by_id)

    def seconds_since(self, earlier: "ThreadWaits", interval: float) -> float:
        """Estimate the longest that any thread waited for a CPU or a page in the `interval` since `earlier`.

        The kernel counts a wait only when it ends, so one estimate may exceed its interval.
        """
        pairs = ((thread, earlier._by_id.get(id, _Thread())) for id, thread in self._by_id.items())
        return max((thread.seconds_since(before, interval) for thread, before in pairs), default=0)
