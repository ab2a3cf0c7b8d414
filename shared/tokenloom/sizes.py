"""Byte counts as people write them."""

import re

_PREFIXES = "KMGT"


def parse_size(text: str) -> int:
    """Reads `4GiB`, `500MB` or a plain count. As in Kubernetes, `4Gi` is binary and `4G` decimal."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", text.strip().upper())
    if not match:
        raise ValueError("expected a size such as 512MiB or 4GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0))


def format_size(size: float) -> str:
    unit = "B"
    for prefix in _PREFIXES:
        if size < 1024:
            break
        size, unit = size / 1024, f"{prefix}iB"
    return f"{size:.4g} {unit}"
