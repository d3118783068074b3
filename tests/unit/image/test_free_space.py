"""The builder's list of free space never names a block that is in use, and the host checks its ranges."""

import json
import random
import re
import subprocess

import pytest

from aenvd._util.files import MIB, opened
from aenvd.errors import GuestError, ImageError
from aenvd.image.convert.pipeline import write_empty_layer
from aenvd.image.docker.guest.free_space import free_ranges
from aenvd.image.docker.trim import _write_zeros

BLOCK = 4096


def _free_blocks_by_dumpe2fs(image):
    listing = subprocess.check_output(["dumpe2fs", image], text=True, stderr=subprocess.DEVNULL)
    for group in listing.split("\nGroup ")[1:]:
        if found := "BLOCK_UNINIT" not in group and re.search(r"  Free blocks: (.*)", group):
            for first, last in re.findall(r"(\d+)-?(\d*)", found[1]):
                yield from range(int(first), int(last or first) + 1)


@pytest.mark.parametrize("size", [100 * MIB + 3 * BLOCK, 1100 * MIB])
def test_it_agrees_with_dumpe2fs(tmp_path, size):
    write_empty_layer(size, tmp_path, tmp_path / "layer")
    image, rng, commands = tmp_path / "empty", random.Random(size), []
    for number in range(40):
        (tmp_path / str(number)).write_bytes(b"x" * rng.randrange(1, 40 * BLOCK))
        commands.append(f"write {number} {number}")
    commands += [f"rm {number}" for number in rng.sample(range(40), 20)]
    commands += [f"setb {rng.randrange(size // BLOCK - 99)} {rng.randrange(1, 99)}" for _ in range(6)]
    script = "\n".join(commands).encode()
    subprocess.run(["debugfs", "-wf-", image], input=script, cwd=tmp_path, capture_output=True, check=True)

    with opened(image) as fd:
        ranges = list(free_ranges(fd))
    free = set(_free_blocks_by_dumpe2fs(image))
    in_whole_bytes = {block for block in free if free.issuperset(range(block & ~7, (block | 7) + 1))}
    assert {block for start, end in ranges for block in range(start // BLOCK, end // BLOCK)} == in_whole_bytes
    assert len(ranges) > 8


@pytest.mark.parametrize(
    ("start", "end", "error"),
    [
        (-BLOCK, BLOCK, GuestError),
        (0, MIB + BLOCK, GuestError),
        (BLOCK, BLOCK, GuestError),
        (2 * BLOCK, BLOCK, GuestError),
        (1, BLOCK, GuestError),
        (0, BLOCK + 1, GuestError),
        (0, "all", ImageError),
    ],
)
def test_the_host_refuses_a_bad_range_and_keeps_no_layer(tmp_path, start, end, error):
    whole_drive = {"start": 0, "end": MIB}
    _write_zeros(tmp_path / "good", MIB, json.dumps([whole_drive]))
    with pytest.raises(error, match="the builder's list of free space"):
        _write_zeros(tmp_path / "bad", MIB, json.dumps([whole_drive, {"start": start, "end": end}]))
    assert [each.name for each in tmp_path.iterdir()] == ["good"]
