"""A batch's two files: JSON lines in, and JSON lines out. Nothing here needs the engine."""

import codecs
import contextlib
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from ferrule.errors import FerruleError
from ferrule.server.refusals import Refusal

_TRIMMINGS = len(codecs.BOM_UTF8 + b"\r\n")


class Line(NamedTuple):
    number: int
    content: bytes | None
    """None if it is too large to read."""


class Requests:
    """Making one checks the file as a whole. Iterating reads the lines that are not empty."""

    def __init__(self, name: str, max_line_bytes: int) -> None:
        self.path, self._limit = _local(name), max_line_bytes
        if self.path.exists() and not self.path.is_file():
            raise FerruleError(f"cannot read {self.path}: it is a folder or a pipe, not a file")
        with _naming("read", self.path), self.path.open("rb") as file:
            head = file.read(4096)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:2]:
            raise FerruleError(f"{self.path} is in UTF-16: save it as UTF-8")
        self.num_lines, last = 0, None
        for line in self:
            self.num_lines, last = self.num_lines + 1, line.content
        if not self.num_lines:
            raise FerruleError(f"{self.path} is empty: it needs a request on each line")
        opens = head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
        if opens and (last is None or last.endswith(b"]")):
            raise FerruleError(
                f"{self.path} is one JSON array: put each request on a line of its own, "
                "as `jq -c '.[]'` does"
            )

    def __iter__(self) -> Iterator[Line]:
        most, number = self._limit + _TRIMMINGS, 0
        with _naming("read", self.path), self.path.open("rb") as file:
            while piece := file.readline(most):
                # Any line may have a mark, in a file that was joined from several.
                content, number = piece.removeprefix(codecs.BOM_UTF8).strip(), number + 1
                fits = len(content) <= self._limit
                while len(piece) == most and not piece.endswith(b"\n"):
                    piece, fits = file.readline(most), False
                if content or not fits:
                    yield Line(number, content if fits else None)


class Results:
    """Making one shows that the file can be written, and leaves what it holds until `begin`."""

    def __init__(self, name: str, requests: Requests) -> None:
        self.path, self.num_answered, self.num_failed = _local(name), 0, 0
        self.has_begun = False
        with _naming("write", self.path):
            if self.path.exists() and self.path.samefile(requests.path):
                raise FerruleError(f"{self.path} is the input file: name another for the output")
            self._file: BinaryIO = self.path.open("ab")

    def begin(self) -> None:
        if self.path.is_file():
            with _naming("write", self.path):
                self._file.truncate(0)
        self.has_begun = True

    def answer(self, custom_id: str, body: bytes) -> None:
        self._write(custom_id, 200, msgspec.Raw(body), None)
        self.num_answered += 1

    def fail(self, custom_id: str | None, number: int, url: str, refusal: Refusal) -> None:
        body = refusal.body(url)
        error = {
            "code": body["error"]["type"],
            "message": f"line {number}: {body['error']['message']}",
            "param": refusal.field,
            "line": number,
        }
        self._write(custom_id, refusal.status, body, error)
        self.num_failed += 1

    def close(self) -> None:
        with _naming("write", self.path):
            self._file.close()

    def _write(self, custom_id: str | None, status: int, body: object, error: object) -> None:
        name = uuid.uuid4().hex
        response = {"status_code": status, "request_id": f"req_{name}", "body": body}
        line = {"id": f"batch_req_{name}", "custom_id": custom_id, "response": response}
        with _naming("write", self.path):
            self._file.write(msgspec.json.encode(line | {"error": error}) + b"\n")
            self._file.flush()


def _local(name: str) -> Path:
    if re.match(r"[A-Za-z][\w+.-]*://", name):
        raise FerruleError(f"{name} is a URL, and run-batch takes only local files")
    return Path(name).expanduser()


@contextlib.contextmanager
def _naming(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FerruleError(f"cannot {verb} {path}: {error.strerror}") from None
