"""What a BUILD file declares: remembered while all that it read is unchanged, and else evaluated in a child process.

Starlark cannot be interrupted inside one operation, and aborts when memory or its stack runs out. So the child has
limits on time and memory, and its death is an error in the BUILD file.
"""

from __future__ import annotations

import os
import sys

import msgpack

from buildtc.artifacts.blobs import checksum
from buildtc.artifacts.memory_file import memory_file
from buildtc.cache.store import Store
from buildtc.engine.compiler import source_digest, tool_version
from buildtc.errors import BuildtcError, describe
from buildtc.rules import tree
from buildtc.workspace.root import Workspace
from buildtc.workspace.seen import Seen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

    Declaration = tuple[str, dict[str, Any], str]  # Kind, attributes and place.

_KIND = "packages"
_SOURCES = ("rules.evaluator", "rules.declarations", "rules.tree", "workspace")
_MAX_MEMORY = 1 << 30
_MAX_PRINTED = 1 << 20


class Declarations:
    def __init__(self, workspace: Workspace, store: Store) -> None:
        self._workspace, self._store = workspace, store
        self._evaluator = [tool_version("starlark_pyo3"), *(source_digest(f"buildtc.{name}") for name in _SOURCES)]
        self._child: _Child | None = None

    def __enter__(self) -> Declarations:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.end()
            self._child = None

    def of(self, package: str, path: str) -> list[Declaration]:
        key = checksum(ascii([self._workspace.root, path, self._evaluator]).encode())
        record = self._store.recall(_KIND, key)
        if not record or not self._still_true(_questions(record["answers"])):
            record = self._evaluate(package, path)
            self._store.note(_KIND, key, record)
        return list(record["declarations"])

    def _still_true(self, answers: list[tuple[tuple[Any, ...], str]]) -> bool:
        return all(tree.ask_again(self._workspace, question) == answer for question, answer in answers)

    def _evaluate(self, package: str, path: str) -> dict[str, Any]:
        child = self._child = self._child or _Child(self._workspace)
        reply = child.ask(package, path)
        answers = _questions(reply["answers"])
        # Our own questions make the witnesses. Where a file has changed since, the child's answer is the one used.
        self._workspace.seen.settled &= [(q, tree.ask_again(self._workspace, q)) for q, _ in answers] == list(answers)
        self._workspace.seen.answers.update(answers)
        if "error" in reply:
            raise BuildtcError(reply["error"])
        if "declarations" not in reply:
            self._child = None
            raise BuildtcError(f"{path}: {child.cause_of_death()}")
        return reply


def _questions(packed: bytes) -> Any:
    return msgpack.unpackb(packed, use_list=False)


class _Child:
    def __init__(self, workspace: Workspace) -> None:
        (requests, to_child), (from_child, replies) = os.pipe(), os.pipe()
        self._printed = memory_file("printed")
        sys.stderr.flush()
        self._process = os.fork()
        if not self._process:
            try:
                for old, new in ((requests, 0), (replies, 1), (self._printed, 2)):
                    os.dup2(old, new)
                os.closerange(3, os.sysconf("SC_OPEN_MAX"))
                _serve(workspace, open(0, "rb", buffering=0), open(1, "wb"))  # noqa: SIM115 - they end with the process
            finally:
                os._exit(1)
        os.close(requests)
        os.close(replies)
        self._pipes = (to_child, from_child)
        self._replies = msgpack.Unpacker(open(from_child, "rb", buffering=0, closefd=False))  # noqa: SIM115

    def ask(self, package: str, path: str) -> dict[str, Any]:
        """The last that the child said, which has neither `declarations` nor an `error` if it died."""
        reply: dict[str, Any] = {}
        answers: dict[tuple[Any, ...], str] = {}
        os.write(self._pipes[0], msgpack.packb([package, path]))
        for reply in self._replies:
            answers.update(_questions(reply["answers"]))
            if len(reply) > 1:
                sys.stderr.write(os.pread(self._printed, _MAX_PRINTED, 0).decode(errors="replace"))
                os.ftruncate(self._printed, os.lseek(self._printed, 0, os.SEEK_SET))
                break
        return reply | {"answers": msgpack.packb(list(answers.items()))}

    def cause_of_death(self) -> str:
        import signal

        from buildtc.rules.limits import TOO_SLOW

        if self.end() == -signal.SIGALRM:
            return TOO_SLOW
        return (
            f"evaluation needed more than {_MAX_MEMORY >> 30} GiB, or was nested too deeply. "
            "Look for a huge or deeply nested value, here and in the files that it loads."
        )

    def end(self) -> int:
        for descriptor in (*self._pipes, self._printed):
            os.close(descriptor)
        os.kill(self._process, 9)
        return os.waitstatus_to_exitcode(os.waitpid(self._process, 0)[1])


def _serve(workspace: Workspace, requests: BinaryIO, replies: BinaryIO) -> None:
    import resource
    import signal

    from buildtc.rules.evaluator import Evaluator
    from buildtc.rules.limits import MAX_SECONDS

    def reply(**fields: object) -> None:
        answers = msgpack.packb(list(workspace.seen.answers.items()))
        replies.write(msgpack.packb({"answers": answers, **fields}))
        replies.flush()

    with open("/proc/self/statm", "rb") as sizes:
        memory = int(sizes.read().split()[0]) * resource.getpagesize() + _MAX_MEMORY
    for limit, value in ((resource.RLIMIT_AS, memory), (resource.RLIMIT_CORE, 0), (resource.RLIMIT_FSIZE, _MAX_MEMORY)):
        soft, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (value if soft == resource.RLIM_INFINITY else min(value, soft), hard))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    evaluator = Evaluator(workspace, before_running=reply)
    for package, path in msgpack.Unpacker(requests):
        workspace.seen = Seen()
        signal.alarm(MAX_SECONDS + 1)
        try:
            reply(declarations=evaluator.declarations(package, path))
        except (BuildtcError, OSError) as error:
            reply(error=describe(error))
        signal.alarm(0)
