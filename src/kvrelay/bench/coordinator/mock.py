"""Workers that answer at once and cost almost nothing, so that a router is all that is measured."""

import asyncio
from typing import Any

import httptools
import msgspec

from kvrelay.builtin.openai.replies import Choice, Completion
from kvrelay.builtin.openai.requests import KVTransferParams
from kvrelay.core.config import Role
from kvrelay.core.events import HEARTBEAT_SECONDS, Snapshot, Update, WorkerStatus
from kvrelay.core.handoff import DisaggregatedParams, LoadOutcome, Timings
from kvrelay.core.hashing import HASH_VERSION
from kvrelay.core.layout import GroupLayout, KVLayout
from kvrelay.core.relayed import REPORT_HEADER, LegReport
from kvrelay.core.ticket import PROTOCOL_VERSION, Ticket, new_id
from kvrelay.core.usage import Usage

PROMPT = "The quick brown fox jumps over the lazy dog. " * 25
PROMPT_TOKENS = list(range(1000, 1250))  # what a real ctx would make of it
ANSWER = " and then some" * 5
TOKENS_PER_BLOCK = 32
TOKEN_SECONDS = 1.0  # a stream never ends, and gets a token this often

_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nTransfer-Encoding: chunked\r\n\r\n"


def _whole(body: bytes, status: bytes = b"200 OK", headers: bytes = b"") -> bytes:
    head = b"HTTP/1.1 %b\r\n%bContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % (status, headers, len(body)) + body


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _completion(choice: Choice, tokens: int, vllm: KVTransferParams | None = None) -> bytes:
    usage = Usage.of(len(PROMPT_TOKENS), tokens) if tokens else None
    reply = Completion("cmpl-0", "text_completion", 0, "mock", [choice], usage, vllm)
    return msgspec.json.encode(reply)


_TICKET = Ticket(new_id(), new_id(), "127.0.0.1", 1, 60_000).signed("secret")
_CTX = Choice(0, None, "length", " and", token_ids=[1], prompt_token_ids=PROMPT_TOKENS)
_CTX.disaggregated_params = DisaggregatedParams.carrying(_TICKET, "context_first")
_CTX.timings = Timings(ctx_queue_ms=0.1, prefill_ms=0.1)
_GEN = Choice(0, None, "length", ANSWER)
_TIMINGS = Timings(gen_queue_ms=0.1, transfer_ms=0.1, decode_ms=0.1, transport="mock")

_CTX_REPLY = _whole(_completion(_CTX, 1))
_VLLM_CTX_REPLY = _whole(
    _completion(Choice(0, None, "length", " and"), 1, KVTransferParams(False, True, [_TICKET]))
)
_GEN_REPLY = _whole(_completion(_GEN, 16))
_REPORT = msgspec.json.encode(LegReport(Usage.of(len(PROMPT_TOKENS), 16), _TIMINGS))
_RELAYED_GEN_REPLY = _whole(
    _completion(_GEN, 16), headers=b"%b: %b\r\n" % (REPORT_HEADER.encode(), _REPORT)
)
_MODELS = _whole(b'{"object": "list", "data": [{"id": "mock"}]}')
_OUTCOME = msgspec.Raw(msgspec.json.encode(LoadOutcome(_TIMINGS)))
_TOKEN = _chunk(b":1\ndata: %b\n\n" % _completion(Choice(0, None, None, " and"), 0))


class MockWorker:
    """It answers as a built-in worker, as a vLLM server and as that server's side port."""

    def __init__(self, role: Role, cached_keys: list[int]) -> None:
        self.role = role
        self.requests = 0
        layout = KVLayout("bfloat16", TOKENS_PER_BLOCK, (GroupLayout(32, 8, 128),))
        status = WorkerStatus(
            role=role,
            protocol=PROTOCOL_VERSION,
            model="mock",
            layout=layout,
            max_seq_len=1 << 17,
            max_batch_size=1 << 20,
        )
        epoch = new_id()
        snapshot = Snapshot(
            epoch=epoch,
            next_id=0,
            hash_version=HASH_VERSION,
            tokens_per_block=TOKENS_PER_BLOCK,
            device=cached_keys,
        )
        self.snapshot = _chunk(msgspec.msgpack.encode(snapshot))
        self.heartbeat = _chunk(
            msgspec.msgpack.encode(Update(epoch=epoch, next_id=0, status=status))
        )

    async def start(self) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(
            lambda: _MockConnection(self), "127.0.0.1", 0, backlog=4096
        )
        self.url = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        return server


class _MockConnection(asyncio.Protocol):
    def __init__(self, worker: MockWorker) -> None:
        self._worker = worker
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._body = b""

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path, self._body = url, b""

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        worker, write = self._worker, self._transport.write
        if self._path == b"/v1/completions":
            worker.requests += 1
            if worker.role == "ctx":
                write(_CTX_REPLY if b"context_only" in self._body else _VLLM_CTX_REPLY)
            elif b'"stream":true' in self._body:
                write(_STREAM_HEAD % b"text/event-stream")
                self._repeat(_TOKEN, TOKEN_SECONDS)
            else:
                write(_RELAYED_GEN_REPLY if b"relayed" in self._body else _GEN_REPLY)
        elif self._path == b"/events":
            write(_STREAM_HEAD % b"application/msgpack" + worker.snapshot)
            self._repeat(worker.heartbeat, HEARTBEAT_SECONDS)
        elif self._path == b"/v1/models":
            write(_MODELS)
        elif self._path == b"/outcomes":
            loads = dict.fromkeys(msgspec.json.decode(self._body), _OUTCOME)
            write(_whole(msgspec.json.encode(loads)))
        elif self._path.startswith((b"/health", b"/live", b"/transfers/")):
            write(_whole(b"{}"))
        else:
            write(_whole(b"{}", b"404 Not Found"))

    def _repeat(self, chunk: bytes, seconds: float) -> None:
        if not self._transport.is_closing():
            self._transport.write(chunk)
            asyncio.get_running_loop().call_later(seconds, self._repeat, chunk, seconds)
