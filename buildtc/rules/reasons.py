"""Why an action ran, in the user's terms: the difference between what its key hashed and what the last one did.

An input that another action made is traced back, so that every reason is one that the user can act on.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from buildtc import stages
from buildtc.engine.engine import CACHED, FAILED, RUN

_Slot = Mapping[str, Any]
_MAX_SHOWN = 60  # Characters of one value.
_MAX_ITEMS = 6


def explain(owner: str, record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For each stage and target of a record in the history: how many actions ran, and the `reasons` if any did."""
    reasons = _Reasons(owner, record["before"], record["last"])
    entries = []
    for name, slot in record["last"].items():
        entry = {field: slot[field] for field in ("stage", "target", RUN, CACHED, FAILED)}
        if not slot[RUN] and not slot[FAILED]:
            why = []
        elif name in record["before"] and set(slot["keys"]) <= set(record["before"][name]["keys"]):
            why = ["--verify redoes every action" if record["verify"] else _why_not_cached(slot)]
        else:
            why = reasons.of(name) or ["what it reads changed"]
        entries.append({**entry, "reasons": why})
    return entries


def _why_not_cached(slot: _Slot) -> str:
    if slot["stage"] == stages.TEST.name:
        return "the cache had no pass for it"
    return "its result was no longer in the cache, or was damaged"


class _Reasons:
    def __init__(self, owner: str, before: Mapping[str, _Slot], last: Mapping[str, _Slot]) -> None:
        self._owner, self._before, self._last = owner, before, last
        self._makers = {digest: name for name, slot in reversed(list(last.items())) for _, digest in slot["outputs"]}
        self._found: dict[str, list[str]] = {}

    def of(self, name: str) -> list[str]:
        if name not in self._found:
            self._found[name] = []  # An output may equal an input.
            self._found[name] = list(dict.fromkeys(self._find(name)))
        return self._found[name]

    def _find(self, name: str) -> Iterator[str]:
        new, old = self._last[name], self._before.get(name)
        if old is None:
            targets = {slot["target"] for slot in self._before.values()}
            if self._before and new["target"] and new["target"] not in targets:
                yield f"first build for the target {new['target']}"
            else:
                yield from _settings(self._before.get(f"plan {new['target']}", new), new, []) or ["first build"]
            return
        yield from _compiler(old["compiler"], new["compiler"])
        changes = list(_changes("", old["params"], new["params"]))
        if changes:
            yield from _settings(old, new, changes) or [text for _, text in changes]
        if new["stage"] == stages.CHECK.name and old["compiler"] == new["compiler"]:
            yield f"{self._owner}: the rules that it declares changed"
        if new["stage"] == stages.KERNEL.name and (plan := f"plan {new['target']}") in self._last:
            yield from self.of(plan)
        for source in old["inputs"] | new["inputs"]:
            if old["inputs"].get(source) != (digest := new["inputs"].get(source)):
                shown = new["names"].get(source) or old["names"].get(source)
                if shown and new["stage"] == stages.IMPORT.name:
                    yield f"{shown}: {_model_change(source, dict(old['outputs']), dict(new['outputs']))}"
                elif shown:
                    both = source in old["inputs"] and digest
                    yield f"{shown}: {'changed' if both else 'added' if digest else 'removed'}"
                elif digest in self._makers:
                    yield from self.of(self._makers[digest])
                elif digest and "import " in self._last:  # External data, which `import` found.
                    yield from self.of("import ")


def _model_change(source: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    if not old or not new:
        return "changed"
    if old["structure"] != new["structure"]:
        return "structure changed"
    return (
        "weights changed"
        if old["values"] != new["values"] or source != "onnx"
        else "changed, but not in its structure or weights"
    )


def _compiler(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for name in (name for name in new if old.get(name) != new[name]):
        if name.startswith("buildtc."):
            yield f"buildtc changed: {name}"
            continue
        was, now = (found.get(name, "").replace(f"{name}-", "") for found in (old, new))
        earlier, later = ([int(part) for part in re.findall("[0-9]+", version)] for version in (was, now))
        verb = "changed" if earlier == later else "upgraded" if earlier < later else "downgraded"
        yield f"{name} {verb}: {was or 'not installed'} -> {now or 'not installed'}"


def _settings(old: _Slot, new: _Slot, resolved: list[tuple[str, str]]) -> list[str]:
    """The attributes behind the `resolved` changes of parameters: those of the same name, and for any that are left,
    those of the target and its policy. The first rule in `settings` is the model, which passes its own on by name."""
    by_name = {path.rpartition(".")[2]: text.partition(": ")[2] for path, text in resolved}
    parts = [set(path.split(".")) for path, _ in resolved]
    changed = []
    for number, (label, attributes) in enumerate(new["settings"].items()):
        for path, text in _changes("", old["settings"].get(label, attributes), attributes):
            if "unset" in text and " -> " in by_name.get(path, ""):  # A default reads better as what it came to.
                text = f"{path}: {by_name[path]}"
            changed.append((path.partition(".")[0], number > 0, f"{label}: {text}"))
    names = {name for name, _, _ in changed}
    left = not parts or any(not names & path for path in parts)
    return [text for name, derived, text in changed if (left and derived) or any(name in path for path in parts)]


def _changes(path: str, old: Any, new: Any) -> Iterator[tuple[str, str]]:
    """Each difference between two values, with the dotted path to it."""
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changes(f"{path}.{name}" if path else name, old.get(name), new.get(name))
        return
    if isinstance(old, list) and isinstance(new, list) and max(len(_show(old)), len(_show(new))) > _MAX_SHOWN:
        old, new = ([item for item in ours if item not in theirs] for ours, theirs in ((old, new), (new, old)))
        if old or new:
            yield path, f"{path}: {_show(old[:_MAX_ITEMS])} -> {_show(new[:_MAX_ITEMS])}"
            return
    shown = [_show(old), _show(new)]
    plain = not isinstance(old, bytes) and not isinstance(new, bytes) and old != new
    if plain and all(len(text) <= _MAX_SHOWN and text.isprintable() for text in shown):
        yield path, f"{path}: {shown[0]} -> {shown[1]}"
    else:
        yield path, f"{path} changed"


def _show(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_show, value))}]"
    return "unset" if value is None else str(value) or '""'
