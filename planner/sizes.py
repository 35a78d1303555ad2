"""Sizes and counts as people write and read them."""

import re

from planner.errors import InputError

_NUMBER = r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*"
_MIB_IN = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
_SCALES = {"T": 1e12, "B": 1e9, "M": 1e6, "K": 1e3}


def parse_size(text: str) -> float:
    """MiB. As on a card's box, `40G`, `40GB` and `40 GiB` are all binary."""
    match = re.fullmatch(_NUMBER + r"([kmgt])(?:i?b|i)?", str(text).strip().lower())
    if not match:
        raise InputError(f"{text!r} is not a size. Write a number and a unit, such as 40G or 400M.")
    return float(match[1]) * _MIB_IN[match[2]]


def parse_count(text: str) -> int:
    """A positive count such as `100B`, `1.5T`, `3e9` or `2,000`."""
    match = re.fullmatch(_NUMBER + r"([kmbt]?)", re.sub("[,_]", "", str(text)).strip().lower())
    count = round(float(match[1]) * _SCALES.get(match[2].upper(), 1)) if match else 0
    if count < 1:
        raise InputError(f"{text!r} is not a count. Write it as 100B, 1.5T or 300000000.")
    return count


def format_count(count: float) -> str:
    """Three significant digits, as in `3.98B`."""
    rounded = float(f"{count:.3g}")
    for suffix, scale in _SCALES.items():
        if rounded >= scale:
            value = rounded / scale
            return f"{value:.{(value < 100) + (value < 10)}f}{suffix}"
    return f"{count:.0f}"


def format_mib(mib: float) -> str:
    if abs(mib) >= 1024**2:
        return f"{mib / 1024**2:,.1f} TiB"
    if abs(mib) >= 1024:
        return f"{mib / 1024:.1f} GiB"
    return f"{mib:.0f} MiB" if abs(mib) >= 10 else f"{mib:.1f} MiB"
