"""An artifact as one file: a plain tar archive whose every byte follows from the manifest and the files.

The manifest comes first, and a file that equals an earlier one is a hard link. A reader extracts nothing and trusts
no header: it works out from the manifest where each file lies, and refuses an archive that has anything else in it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from buildtc.artifacts.blobs import Blob
from buildtc.artifacts.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest

_BLOCK = 512  # Also the alignment of every file, which is more than the weights need.
_SIZE_FIELD = slice(124, 135)
_NAME_BYTES, _LARGEST_PLAIN_SIZE = 100, 8**11 - 1
_FILE, _LINK, _EXTENDED = b"0", b"1", b"x"


def write(manifest: Manifest, read: Callable[[str], memoryview]) -> Iterator[bytes | memoryview]:
    """The archive, in pieces. `read` gives a file's content by its path."""
    for piece in _pieces(manifest):
        yield read(piece) if isinstance(piece, str) else piece


def manifest_bytes(archive: memoryview) -> memoryview:
    """Raises ValueError if this is no archive of ours."""
    size = int(bytes(archive[_SIZE_FIELD]), 8)
    if not 0 < size <= MAX_MANIFEST_BYTES or archive[:_BLOCK] != _header(MANIFEST, size):
        raise ValueError("it does not start with a manifest")
    return archive[_BLOCK : _BLOCK + size]


def members(archive: memoryview, manifest: Manifest) -> dict[Blob, memoryview]:
    """Where each file lies. Raises ValueError unless all around the files is as `write` makes it."""
    found, start = {}, 0
    for piece in _pieces(manifest):
        end = start + (manifest.files[piece].size if isinstance(piece, str) else len(piece))
        if end > len(archive):
            raise ValueError("is cut short")
        if isinstance(piece, str):
            found[manifest.files[piece]] = archive[start:end]
        elif archive[start:end] != piece:
            raise ValueError("holds something other than what its manifest lists")
        start = end
    if start != len(archive):
        raise ValueError("goes on after its end")
    return found


def _pieces(manifest: Manifest) -> Iterator[bytes | str]:
    """A path stands for that file's content."""
    content = manifest.encode()
    yield _header(MANIFEST, len(content)) + content + _padding(len(content))
    first: dict[Blob, str] = {}
    for path, blob in sorted(manifest.files.items()):
        if first.setdefault(blob, path) == path:
            yield from (_header(path, blob.size), path, _padding(blob.size))
        else:
            yield _header(path, 0, _LINK, first[blob])
    yield bytes(2 * _BLOCK)


def _padding(size: int) -> bytes:
    return bytes(-size % _BLOCK)


def _header(path: str, size: int, kind: bytes = _FILE, link: str = "") -> bytes:
    """POSIX ustar, after a pax header for what does not fit. Written here, since tarfile's bytes vary with Python."""
    names = {"path": path, "linkpath": link}
    records = [_record(key, name) for key, name in names.items() if len(name) > _NAME_BYTES or not name.isascii()]
    if size > _LARGEST_PLAIN_SIZE:
        records.append(_record("size", str(size)))
        size = 0
    extended = b"".join(records)
    before = extended and _header("pax", len(extended), _EXTENDED) + extended + _padding(len(extended))
    name, target = (text.encode("ascii", "replace")[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0") for text in names.values())
    head = name + b"%07o\0%07o\0%07o\0%011o\0%011o\0" % (0o644, 0, 0, size, 0)  # Mode, owner, group, size and time.
    tail = (kind + target + b"ustar\x0000").ljust(_BLOCK - len(head) - 8, b"\0")
    return before + head + b"%06o\0 " % sum(head + b" " * 8 + tail) + tail


def _record(key: str, value: str) -> bytes:
    """It starts with its own length."""
    text = f" {key}={value}\n".encode()
    return b"%d" % (len(text) + len(str(len(text) + len(str(len(text)))))) + text
