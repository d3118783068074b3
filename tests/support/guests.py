"""Things that tests do inside a sandbox."""

from tests.support.daemon import PATIENCE, eventually, stored_bytes

# The count lives only in the shell's memory, so it carries on only if the process does.
_COUNTER = "n=0; while :; do n=$((n + 1)); echo $n >> /dev/shm/count; sleep 0.2; done"


def sh(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=PATIENCE, request_timeout=PATIENCE, **options).stdout.strip()


def count(sandbox):
    numbers = list(map(int, sandbox.files.read("/dev/shm/count").split()))
    assert numbers == list(range(1, len(numbers) + 1))
    return len(numbers)


def start_counter(sandbox):
    sandbox.files.write("/dev/shm/count", "")
    pid = sandbox.commands.run(_COUNTER, background=True, timeout=0).pid
    eventually(lambda: count(sandbox))
    return pid


def assert_counting(sandbox, at_least=1):
    before = count(sandbox)
    assert before >= at_least
    eventually(lambda: count(sandbox) > before)


def read_from_disk(sandbox, command):
    """Run it with nothing left in the guest's page cache."""
    return sh(sandbox, f"sync; echo 3 > /proc/sys/vm/drop_caches; cd /home/user; {command}", user="root")


def write_random(sandbox, path, mib):
    """In place. Returns the file's checksum."""
    fill = f"dd if=/dev/urandom of={path} bs=1M count={mib} conv=notrunc status=none"
    return sh(sandbox, f"{fill} && cksum < {path}")


def assert_discards(daemon, sandbox):
    """On QEMU. Firecracker offers its guests no discard."""
    write_random(sandbox, "large", 12)
    sh(sandbox, "sync")
    full = stored_bytes(daemon.layers)
    assert full > 12 << 20
    sh(sandbox, "rm large; sync")
    eventually(lambda: stored_bytes(daemon.layers) < full - (10 << 20))
