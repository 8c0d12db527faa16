"""Reading a text file, optionally gzipped, as blocks of whole UTF-8 lines."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Limits
from curvecast.tabular.sources.source import check_byte_count, make_cell_length_error

BLOCK_BYTES = 2**24
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


@dataclass(frozen=True)
class TextFile:
    """The text file at `path`. If `encoding` is None, it is detected."""

    path: Path
    encoding: str | None
    limits: Limits
    default_encoding: str | None = None
    """The encoding if the file is not Unicode. None, or a Unicode encoding, means Windows-1252."""
    warnings: dict[str, str] = field(default_factory=dict)

    def iter_blocks(self, size: int) -> Iterator[bytes]:
        """Yield UTF-8 blocks of about `size` bytes that end at line boundaries."""
        remainder = b""
        for chunk in self._decode(self._read_chunks(size)):
            if b"\n" not in chunk:  # Classic Mac OS line ends, which Excel still offers.
                chunk = chunk[:-1].replace(b"\r", b"\n") + chunk[-1:]
            end = _find_last_record_end(remainder, chunk)
            if end:
                yield remainder + chunk[:end]  # Copies nothing if the chunk is whole lines already.
            remainder = chunk[end:] if end else remainder + chunk
            if len(remainder) > 4 * self.limits.max_cell_length + 64 * self.limits.max_columns:
                raise make_cell_length_error("An unterminated line", self.limits)
        if remainder:
            yield remainder + b"\n"

    def iter_lines(self) -> Iterator[str]:
        """Yield decoded lines, with their terminators."""
        for block in self.iter_blocks(2**16):
            yield from (line.decode() for line in block.splitlines(keepends=True))

    def get_encoding(self) -> str | None:
        """Return `encoding`, or else the encoding of the first block unless it is ASCII."""
        chunk = next(self._read_chunks(2**16), b"")
        return self.encoding or (None if _is_ascii(chunk) else self._detect_encoding(chunk))

    def _read_chunks(self, size: int) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            compressed = file.peek(2).startswith(b"\x1f\x8b")
            yield from self._decompress(file, size) if compressed else _read_lines(file, size)

    def _decompress(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        try:
            with gzip.GzipFile(fileobj=file) as stream:
                while chunk := stream.read(size):
                    check_byte_count(stream.tell(), self.limits)
                    yield chunk
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InvalidInput(f"The gzip file is damaged ({error}). Send it again.") from error

    def _decode(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Transcode `chunks` to UTF-8. ASCII passes through and leaves the encoding undecided."""
        encoding, decoder = self.encoding, None
        try:
            for chunk in chunks:
                if not encoding and _is_ascii(chunk):
                    yield chunk
                    continue
                encoding = encoding or self._detect_encoding(chunk)
                decoder = decoder or codecs.getincrementaldecoder(encoding)()
                # Each of several concatenated files starts with a byte-order mark.
                text = decoder.decode(chunk).removeprefix("\ufeff").replace("\n\ufeff", "\n")
                yield text.encode()
            if decoder:
                decoder.decode(b"", final=True)
        except UnicodeError as error:
            raise InvalidInput(
                f"The file is not {encoding} text ({error}). Set `encoding`, or save it as UTF-8."
            ) from error

    def _detect_encoding(self, chunk: bytes) -> str:
        import chardet

        detected = chardet.detect(chunk, max_bytes=len(chunk), include_encodings=_ENCODINGS)
        if detected["encoding"] is None:
            raise InvalidInput(
                "The file is not a table in a supported format. Use CSV, TSV, Parquet, "
                "Feather, xlsx, ARFF or LIBSVM; the text formats may be compressed with gzip."
            )
        if detected["encoding"] == "Windows-1252":
            if not codecs.lookup(self.default_encoding or "utf-8").name.startswith("utf"):
                return str(self.default_encoding)
            self.warnings["encoding"] = (
                "The file was read as Windows-1252. If characters look wrong, set `encoding`."
            )
        return detected["encoding"]


def _is_ascii(chunk: bytes) -> bool:
    return chunk.isascii() and b"\0" not in chunk[:64]  # UTF-16 has null bytes.


def _read_lines(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield chunks of whole lines. Seeking ahead to the line end avoids copying every byte."""
    while True:
        start = file.tell()
        file.seek(start + size)
        length = size + len(file.readline(size))
        file.seek(start)
        if not (chunk := file.read(length)):
            return
        yield chunk


def _find_last_record_end(remainder: bytes, chunk: bytes) -> int:
    """Return the offset after the last newline in `chunk`, preferring one outside quotes."""
    last = end = chunk.rfind(b"\n") + 1
    if b'"' not in chunk:
        return last
    quotes = remainder.count(b'"') + chunk.count(b'"', 0, end)
    while quotes % 2 and end > max(last - 2**16, 0):
        previous = chunk.rfind(b"\n", 0, end - 1) + 1
        quotes -= chunk.count(b'"', previous, end)
        end = previous
    return end if end and quotes % 2 == 0 else last
