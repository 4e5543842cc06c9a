"""Reads traces in the forms that they are published in. docs/caching.md lists them."""

import csv
import gzip
import itertools
import lzma
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import Count, Positive, blocks_for
from kvrelay.loadgen.request import BLOCK_TOKENS, TimeUnit, TraceRequest
from kvrelay.loadgen.synthetic import WORKLOADS, draw

Lines = Iterable[tuple[int, str]]  # with their numbers

_MILLISECONDS = {"ms": 1, "s": 1000}
_BAILIAN_BLOCK_TOKENS = 16
_BLOCK_SIZES = [2**power for power in range(13)]
_LENGTH_COLUMNS = ("contexttokens", "request tokens")  # Azure's and BurstGPT's
_OUTPUT_COLUMNS = ("generatedtokens", "response tokens")
_NUMBER = re.compile(r"\d{1,20}(\.\d*)?([eE][-+]?\d\d?)?")
_OPENERS: dict[str, Any] = {".xz": lzma.open, ".gz": gzip.open}


class _Row(msgspec.Struct):
    """A line of Mooncake's format or, if it has a chat's id, of Qwen-Bailian's."""

    timestamp: float
    input_length: Positive
    hash_ids: list[int | str]
    output_length: Count = 0
    chat_id: Any = None
    parent_chat_id: Any = None


class _BadLine(Exception):
    def __init__(self, number: int, problem: object) -> None:
        super().__init__(f"line {number}: {problem}")


def load_trace(
    name: str,
    *,
    block_tokens: int | None = None,
    time_unit: TimeUnit | None = None,
    limit: int | None = None,
) -> list[TraceRequest]:
    """The first `limit` requests of a file, or of one of WORKLOADS, in order of arrival.

    `block_tokens` and `time_unit` are for a file whose rows do not show them.
    """
    if name in WORKLOADS:
        requests = sorted(draw(name), key=lambda request: request.timestamp)[:limit]
    else:
        requests = _read(Path(name), block_tokens, time_unit, limit)
    if len({request.timestamp for request in requests}) < 2:
        raise ConfigError(f"{name} needs requests at two times or more")
    return sorted(requests, key=lambda request: request.timestamp)


def _read(
    path: Path, block_tokens: int | None, unit: TimeUnit | None, limit: int | None
) -> list[TraceRequest]:
    try:
        with _OPENERS.get(path.suffix, open)(path, "rt", encoding="utf-8-sig") as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            if not (first := next(lines, None)):
                return []
            rows = itertools.chain([first], lines)
            if first[1].lstrip().startswith(("{", "[")):
                return _from_json(itertools.islice(rows, limit), block_tokens, unit)
            return list(itertools.islice(_from_csv(rows, unit or "s"), limit))
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, csv.Error) as error:
        raise ConfigError(f"cannot read the trace {path}: {error}") from None
    except _BadLine as error:
        raise ConfigError(f"{path}, {error}") from None


def _from_json(lines: Lines, block_tokens: int | None, unit: TimeUnit | None) -> list[TraceRequest]:
    rows = {}
    for number, line in lines:
        try:
            rows[number] = msgspec.json.decode(line, type=_Row, strict=False)
        except msgspec.DecodeError as error:
            raise _BadLine(number, error) from None
        if not math.isfinite(rows[number].timestamp):
            raise _BadLine(number, "timestamp is not a finite number")
    is_bailian = any((row.chat_id, row.parent_chat_id) != (None, None) for row in rows.values())
    size = block_tokens or _block_size(rows, _BAILIAN_BLOCK_TOKENS if is_bailian else BLOCK_TOKENS)
    scale = _MILLISECONDS[unit or ("s" if is_bailian else "ms")]
    renumbered: dict[int | str, int] = {}  # ids may be hashes, and each must fit in a token
    requests = []
    for number, row in rows.items():
        if len(row.hash_ids) < row.input_length // size:
            raise _BadLine(number, f"hash_ids must have an id for each {size} tokens")
        ids = [renumbered.setdefault(given, len(renumbered)) for given in row.hash_ids]
        requests.append(
            TraceRequest(scale * row.timestamp, row.input_length, ids, size, row.output_length)
        )
    return requests


def _block_size(rows: dict[int, _Row], usual: int) -> int:
    """The tokens that an id stands for. A row may or may not have one for its last, part block."""
    sizes = _BLOCK_SIZES
    for number, row in rows.items():
        length, count = row.input_length, len(row.hash_ids)
        fitting = [size for size in sizes if length // size <= count <= blocks_for(length, size)]
        if not fitting:
            expected = usual if usual in sizes else sizes[0]
            raise _BadLine(
                number,
                f"it has {count} hash_ids for {length} tokens, and not an id for each {expected} "
                "tokens; if the file is right, give --block-tokens",
            )
        sizes = fitting
    if usual not in sizes and len(sizes) > 1:
        raise _BadLine(
            max(rows), f"an id may stand for {sizes[0]} or {sizes[1]} tokens: give --block-tokens"
        )
    return usual if usual in sizes else sizes[0]


def _from_csv(lines: Iterator[tuple[int, str]], unit: TimeUnit) -> Iterator[TraceRequest]:
    """These traces say nothing of prefixes, so each prompt begins with a block of its own."""
    delimiter, header = _find_header(lines)
    length_column = next(name for name in _LENGTH_COLUMNS if name in header)
    for number, line in lines:
        cells = _cells(line, delimiter)
        if not any(cells) or [cell.lower() for cell in cells] == header:  # as in joined files
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise _BadLine(number, f"it has {len(cells)} values for {len(header)} columns")
        row = dict(zip(header, cells, strict=False))
        if length := _length(number, row[length_column]):  # some of BurstGPT's failures have none
            time = _milliseconds(number, row["timestamp"], unit)
            output = next((_length(number, row[c]) for c in _OUTPUT_COLUMNS if row.get(c)), 0)
            yield TraceRequest(time, length, [number], output_length=output)


def _find_header(lines: Lines) -> tuple[str, list[str]]:
    """Its delimiter and its names. A spreadsheet may have put a title above it."""
    for _, line in itertools.islice(lines, 10):
        for delimiter in ",;\t":
            names = _cells(line.lower(), delimiter)
            if "timestamp" in names and set(names) & set(_LENGTH_COLUMNS):
                return delimiter, names
    raise _BadLine(
        1, "expected a JSON object, or a header with Timestamp and ContextTokens or Request tokens"
    )


def _cells(line: str, delimiter: str) -> list[str]:
    (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in cells]


def _length(number: int, text: str) -> int:
    has_thousands = text[-4:-3] == "."  # or 1.000 would pass for 1
    if not _NUMBER.fullmatch(text) or not float(text).is_integer() or has_thousands:
        raise _BadLine(number, f"{text!r} is not a number of tokens")
    return int(float(text))


def _milliseconds(number: int, text: str, unit: TimeUnit) -> float:
    try:
        if _NUMBER.fullmatch(text):
            return float(text) * _MILLISECONDS[unit]
        time = datetime.fromisoformat(text)
    except ValueError:
        raise _BadLine(number, f"{text!r} is neither a number nor an ISO 8601 time") from None
    return 1000 * time.replace(tzinfo=time.tzinfo or UTC).timestamp()
