"""How much host memory this process can still take."""

from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# By controller, for cgroups v2 and v1: the limit, the usage, and the part of it that is page cache.
FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_host_bytes() -> int:
    """In a container the machine may have far more than the cgroup allows."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in FILES:
            continue
        limit_file, usage_file, reclaimable = FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (CGROUPS / controller / level for level in (own, *own.parents)):
            limit = (folder / limit_file).read_text() if (folder / limit_file).exists() else ""
            if limit.strip().isdigit():
                stat = folder / "memory.stat"  # Some sandboxes have none.
                counts = map(str.split, stat.read_text().splitlines() if stat.exists() else ())
                cache = sum(int(count) for name, count in counts if name in reclaimable)
                yield int(limit) - int((folder / usage_file).read_text()) + cache
