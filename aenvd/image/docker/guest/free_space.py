"""Lists the free space of an unmounted ext4 drive that aenvd made, from its block bitmaps.

free_space.py DEVICE OUTPUT    writes the start and the end of each range in bytes, as JSON
"""

import heapq
import json
import os
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

SUPERBLOCK = 1024
BLOCK_UNINIT = 2  # a group's flag: none of its blocks has ever been used, and its bitmap is not written
MAX_RANGES = 30_000  # the host reads at most 2 MiB


def free_ranges(fd: int) -> Iterator[tuple[int, int]]:
    """Only whole bytes of a bitmap count, so up to 7 blocks at each end of a range are left out."""
    superblock = os.pread(fd, 1024, SUPERBLOCK)
    count_low, first_block, log_size, per_group = struct.unpack_from("<I12xII4xI", superblock, 0x4)
    [descriptor_size] = struct.unpack_from("<H", superblock, 0xFE)
    [count_high] = struct.unpack_from("<I", superblock, 0x150)
    block_size = 1024 << log_size
    for group, start in enumerate(range(first_block, count_high << 32 | count_low, per_group)):
        descriptor = os.pread(fd, descriptor_size, (first_block + 1) * block_size + group * descriptor_size)
        bitmap_low, flags, bitmap_high = struct.unpack_from("<I14xH12xI", descriptor)
        if not flags & BLOCK_UNINIT:
            bitmap = os.pread(fd, per_group // 8, (bitmap_high << 32 | bitmap_low) * block_size)
            for run in re.finditer(rb"\0+", bitmap):
                yield (start + 8 * run.start()) * block_size, (start + 8 * run.end()) * block_size


if __name__ == "__main__":
    # O_EXCL fails if the drive is still mounted anywhere, when its bitmaps may be out of date.
    found = free_ranges(os.open(sys.argv[1], os.O_RDONLY | os.O_EXCL))
    largest = heapq.nlargest(MAX_RANGES, found, key=lambda each: each[1] - each[0])
    Path(sys.argv[2]).write_text(json.dumps([{"start": start, "end": end} for start, end in sorted(largest)]))
