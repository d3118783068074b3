"""How long the host keeps a VMM's threads from running."""

from contextlib import suppress
from pathlib import Path

from attrs import Factory, frozen

_GONE = (FileNotFoundError, ProcessLookupError)


@frozen
class ThreadWaits:
    """One reading of a process's threads."""

    cpu_waits: dict[str, float] = Factory(dict)  # each thread's seconds in a run queue so far, by thread ID
    is_blocked: bool = False  # whether a thread is in uninterruptible sleep, as for a page fault

    @classmethod
    def of(cls, pid: int) -> "ThreadWaits":
        cpu_waits, is_blocked = {}, False
        with suppress(*_GONE):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with suppress(*_GONE):
                    is_blocked |= (thread / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"D"
                    cpu_waits[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
        return cls(cpu_waits, is_blocked)

    def seconds_since(self, earlier: "ThreadWaits", interval: float) -> float:
        """Estimate the longest that any thread was held up in the `interval` seconds since `earlier`.

        The kernel counts a wait only when it ends, so one estimate may exceed its interval.
        """
        if self.is_blocked:
            return interval
        waits = (total - earlier.cpu_waits.get(thread, 0) for thread, total in self.cpu_waits.items())
        return max(waits, default=0)
