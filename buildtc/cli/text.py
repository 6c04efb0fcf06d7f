"""Figures and tables for people. A model's names cannot send control codes to the terminal."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from math import floor, log10


def printable(text: object, also: str = "") -> str:
    return "".join(c if c.isprintable() or c in also else ascii(c)[1:-1] for c in str(text))


def figure(value: float) -> str:
    """At least three significant digits, with no exponent."""
    return f"{value:.{max(0, 2 - floor(log10(value)))}f}" if value > 0 else "0"


def duration(seconds: float) -> str:
    unit, scale = next((pair for pair in (("s", 1.0), ("ms", 1e3)) if seconds * pair[1] >= 1), ("us", 1e6))
    return f"{figure(seconds * scale)} {unit}"


def tensor_type(dtype: str, shape: Iterable[object]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def print_table(rows: Sequence[Sequence[object]], right: Collection[int] = (), indent: str = "  ") -> None:
    """`right` has the columns that are aligned on the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row))
        print(f"{indent}{'  '.join(padded)}".rstrip())
