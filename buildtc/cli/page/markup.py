"""HTML and SVG as values. Every string is text, and is escaped: only `tag` makes markup."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from buildtc.artifacts.scopes import GLOBAL, TEXTURES
from buildtc.cli.text import printable


class Markup(str):
    """Already HTML."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """`tag("p.note.wide", ...)` has two classes. A child may be a list, and `data_step` is written `data-step`."""
    name, _, classes = name.partition(".")
    named = {"class": classes.replace(".", " ") or None} | attributes
    pairs = (f' {key.replace("_", "-")}="{_text(value)}"' for key, value in named.items() if value is not None)
    return Markup(f"<{name}{''.join(pairs)}>{''.join(map(_text, children))}</{name}>")


def _text(value: object) -> str:
    if isinstance(value, Markup):
        return value
    if isinstance(value, list):
        return "".join(map(_text, value))
    return f"{value:.2f}" if isinstance(value, float) else escape(printable(value))


def scope_class(scope: str) -> str:
    known = [GLOBAL, *TEXTURES]
    return f"colour{known.index(scope) if scope in known else len(known)}"


def legend(entries: Iterable[tuple[str, str]]) -> Markup:
    """Each is a class that sets a colour, and its meaning."""
    return tag("div.legend", [tag("span", tag(f"i.{colour}"), meaning) for colour, meaning in entries])


def panel(name: str, title: str, summary: str, *body: object) -> Markup:
    return tag(f"section.panel.{name}", tag("h2", title), tag("p.summary", summary), *body)
