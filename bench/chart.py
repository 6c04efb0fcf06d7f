"""Draws the records of `python -m bench --json` as an SVG: a panel for each row, and a bar for each model.

A bar is the best peer's median over buildtc's, so longer is better. Each panel has its own scale, from zero.
Rows that are set against a limit are left out. The same records always give the same bytes.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from bench.processes import Failure
from bench.rounds import OURS

Panel = dict[str, float | None]  # By model. None if buildtc, or every peer, could not be measured.

_COLUMNS, _MARGIN, _LINE = 2, 16, 18
_LABEL_WIDTH, _BAR_WIDTH, _VALUE_WIDTH = 140, 190, 60
_PANEL_WIDTH = _LABEL_WIDTH + _BAR_WIDTH + _VALUE_WIDTH
_LABEL_LETTERS, _TITLE_LETTERS = 19, 52
_CAPTION = f"The best peer over {OURS}. Longer is better."
# It has a background of its own, since a page need not follow the system's colour scheme.
_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --win: #4c8fd6; --loss: #d9730d; font: 12px sans-serif }
@media (prefers-color-scheme: dark) { svg { --paper: #161b22; --ink: #e6edf3; --win: #3f7fc4; --loss: #f0883e } }
.paper { fill: var(--paper) } .win { fill: var(--win) } .loss { fill: var(--loss) }
text { fill: var(--ink) } line { stroke: var(--ink) }
.title, text.loss { font-weight: bold } .model { text-anchor: end } .par { text-anchor: middle; font-size: 10px }
"""


def read_panels(files: Iterable[Path], wanted: Sequence[str] = ()) -> dict[str, Panel]:
    """By title, for the titles that contain one of `wanted`. The last record of a row and a model stands."""
    panels: dict[str, Panel] = {}
    for file in files:
        try:
            for record in json.loads(file.read_bytes())["rows"]:
                if not record["allowance"] and any(text in record["row"] for text in wanted or [""]):
                    panels.setdefault(str(record["row"]), {})[str(record["model"])] = _ratio(record["ratios"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Failure(f"{file} is not what `python -m bench --json` writes: {error!r}") from error
    if not panels:
        raise Failure("no row sets buildtc against a peer" + (" and matches --row" if wanted else ""))
    return panels


def _ratio(ratios: dict[str, float]) -> float | None:
    if not all(0 < ratio < math.inf for ratio in ratios.values()):
        raise ValueError("a ratio is not a positive number")
    return min(ratios.values(), default=None)


def draw(panels: dict[str, Panel]) -> str:
    titled, top = list(panels.items()), _MARGIN + 2 * _LINE
    shapes = [_text(_MARGIN, _MARGIN + 10, _CAPTION, "caption")]
    for first in range(0, len(titled), _COLUMNS):
        abreast = titled[first : first + _COLUMNS]
        for column, (title, panel) in enumerate(abreast):
            shapes += _panel(_MARGIN + column * _PANEL_WIDTH, top, title, panel)
        top += (max(len(panel) for _, panel in abreast) + 3) * _LINE
    width, height = 2 * _MARGIN + min(len(titled), _COLUMNS) * _PANEL_WIDTH, top - _LINE
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img">',
            f"<title>{_CAPTION}</title>",
            f"<style>{_STYLE}</style>",
            f'<rect class="paper" width="{width}" height="{height}" rx="6"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _panel(left: int, top: int, title: str, panel: Panel) -> Iterator[str]:
    zero, scale = left + _LABEL_WIDTH, _BAR_WIDTH / max([1, *filter(None, panel.values())])
    par, bottom = zero + scale, top + len(panel) * _LINE + 8
    yield _text(left, top, _fitted(title, _TITLE_LETTERS), "title")
    for number, (model, ratio) in enumerate(panel.items(), 1):
        baseline = top + number * _LINE + 2
        yield _text(zero - 6, baseline, _fitted(Path(model).stem, _LABEL_LETTERS), "model")
        if ratio is None:
            yield _text(par + 4, baseline, "no figure", "value")
            continue
        kind, end = "win" if ratio >= 1 else "loss", zero + ratio * scale
        yield f'<rect class="{kind}" x="{zero}" y="{baseline - 11}" width="{end - zero:.1f}" height="13"/>'
        yield _text(max(end, par) + 4, baseline, f"{ratio:.2f}x", "value" if ratio >= 1 else "value loss")
    yield f'<line x1="{par:.1f}" y1="{top + 6}" x2="{par:.1f}" y2="{bottom}"/>'
    yield _text(par, bottom + 11, "1.0x", "par")


def _fitted(text: str, letters: int) -> str:
    """XML has no way to write most control characters."""
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return text if len(text) <= letters else f"{text[: letters - 1]}…"


def _text(x: float, y: float, text: str, kind: str) -> str:
    return f'<text class="{kind}" x="{x:.1f}" y="{y}">{escape(text)}</text>'


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("records", nargs="+", type=Path, metavar="FILE.json")
    parser.add_argument("chart", type=Path, metavar="OUT.svg")
    parser.add_argument("--row", action="append", default=[], metavar="TEXT", help="only rows with this in their title")
    args = parser.parse_args(words)
    if args.chart.suffix != ".svg":  # Or a forgotten name would overwrite the last of the records.
        parser.error(f"the last file is the chart, so its name must end in .svg, unlike {args.chart}")
    try:
        args.chart.write_bytes(draw(read_panels(args.records, args.row)).encode())
    except (Failure, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
