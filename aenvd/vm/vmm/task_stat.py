"""Reads the `stat` file of a process or a thread, which proc_pid_stat(5) describes."""

from pathlib import Path

from attrs import frozen

_STATE, _MINOR_FAULTS, _MAJOR_FAULTS = 0, 7, 9  # among the fields that follow the name


@frozen
class TaskStat:
    name: bytes
    is_blocked: bool  # in an uninterruptible wait
    minor_faults: int
    major_faults: int

    @classmethod
    def read(cls, folder: Path) -> "TaskStat":
        start, _, rest = (folder / "stat").read_bytes().rpartition(b")")
        name, fields = start.partition(b"(")[2], rest.split()
        return cls(name, fields[_STATE] == b"D", int(fields[_MINOR_FAULTS]), int(fields[_MAJOR_FAULTS]))
