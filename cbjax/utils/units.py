"""Byte counts as people write them."""

import re

KIB, MIB, GIB = 2**10, 2**20, 2**30

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def format_bytes(count: int) -> str:
    for unit, size in ("GiB", GIB), ("MiB", MIB), ("KiB", KIB):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS:
        raise ValueError("give a size such as 80GiB, 24GB or 512MiB, or a number of bytes")
    return int(float(match[1]) * _UNITS[match[2]])
