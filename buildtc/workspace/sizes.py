"""Sizes in bytes, as people write them."""

from __future__ import annotations

from buildtc.errors import UsageError

_PREFIXES = ("", "k", "m", "g", "t")
_UNITS = {
    **{f"{prefix}{b}": 1000**power for power, prefix in enumerate(_PREFIXES) for b in ("", "b")},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate(_PREFIXES) if prefix},
}
_LARGEST = 2**62


def parse_size(text: str, place: str) -> int:
    number = text.lower().rstrip("kmgtib ")
    unit = text.lower()[len(number) :].strip()
    if unit not in _UNITS or not number.replace(".", "", 1).isdecimal():
        raise UsageError(f'{place} is {text!r}. Give a size, such as "500MB" or "10GB".')
    return int(min(float(number) * _UNITS[unit], _LARGEST))


def spell_size(size: int) -> str:
    unit = next((unit for unit in ("tb", "gb", "mb", "kb") if size >= _UNITS[unit]), None)
    return f"{size / _UNITS[unit]:.1f} {unit.upper()}" if unit else f"{size} bytes"
