"""That time and memory grow no faster than the job, and that no job holds an event loop."""

import http.client
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from kvrelay.builtin.openai.requests import ChatRequest, parse_request
from kvrelay.builtin.text.outputs import Outputs
from kvrelay.builtin.text.transcript import Transcript
from kvrelay.core.sampling import SamplingParams
from kvrelay.core.ticket import new_id
from kvrelay.testing import Cluster, default_model
from tests.builtin.worker.vocabularies import byte_level, load

MIB = 1 << 20
MEMORY_CAP = 1024 * MIB  # for each process, over what it has when it is warm
LONGEST_HOLD_MS = 100
NOISE = 1.5  # of CPU time, on shared cores
SLACK_MIB = 2  # a small job partly fits in memory that the allocators already have

STOPS = ["a" * (990 + i) + "b" for i in range(32)]
TEXT = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^a*$"}}}


def chat(messages=1, **fields):
    return {"messages": [{"role": "user", "content": "a"}] * messages, **fields}


def tools(count):
    schema = {"properties": {f"key{i}": {"type": "string"} for i in range(10)}}
    return [{"function": {"name": new_id(), "parameters": schema}} for _ in range(count)]


def output(count, byte, **fields):
    return {"prompt": "a", "max_tokens": count, "logit_bias": {byte: 100}, **fields}


# A job's usual size, and its request at any size.
JOBS = {
    "tokens of prompt": (4000, lambda n: {"prompt": "a" * n}),
    "tokens of prompt, with n=32": (400, lambda n: {"prompt": "a" * n, "n": 32}),
    "tokens of prompt, echoed with 20 logprobs": (
        1000,
        lambda n: {"prompt": "a" * n, "echo": True, "logprobs": 20},
    ),
    "messages, with n=32": (1000, lambda n: chat(n, n=32)),
    "lists in chat_template_kwargs, with n=128": (
        4900,
        lambda n: chat(n=128, chat_template_kwargs={"x": [[]] * n}),
    ),
    "required tools, with n=32": (50, lambda n: chat(n=32, tools=tools(n), tool_choice="required")),
    "bytes of escapes in an unknown field": (800_000, lambda n: chat(x="\\" * (n // 2))),
    "tokens of output, streamed": (400, lambda n: output(n, 0xFF, stream=True, stop=STOPS)),
    "tokens of output, with 20 logprobs and a schema": (
        400,
        lambda n: output(n, ord("a"), logprobs=20, response_format=TEXT),
    ),
}
# A step of the model costs a hundred times what its token's text does, so text is timed alone.
TEXTS = {
    "invalid UTF-8": ("", 0xFF, ()),
    "a run of special tokens": ("", 257, ()),
    "text that 32 overlapping stop strings begin with": ("", ord("a"), STOPS),
    "reasoning": ("<think>", ord("a"), ()),
    "whitespace before a tool call": ("a", ord("\n"), ()),
    "a tool call": ('<tool_call>{"', ord("a"), ()),
}
REFUSED = {
    "330,000 lists": lambda: chat(n=128, chat_template_kwargs={"x": [[]] * 330_000}),
    "2,700,000 lists": lambda: chat(n=128, chat_template_kwargs={"x": [[]] * 2_700_000}),
    "270,000 messages": lambda: chat(270_000, n=32),
    "1,200,000 floats": lambda: chat(chat_template_kwargs={"x": [0.5] * 1_200_000}),
    "1,000,000 token ids": lambda: {"prompt": [300] * 1_000_000},
}


class Cost(NamedTuple):
    status: int
    seconds: float  # of CPU, in all processes together
    mib: float  # the most that one process grew by
    hold_ms: float


def soak_growth():
    """Yields whether each check passed, and what it found."""
    yield from growth_of_text()
    yield from growth_in_a_cluster()


def growth_of_text():
    template = "<tool_call>arguments</think>"
    tokenizer, library = load(byte_level(), chat_template=template)
    outputs = Outputs(tokenizer, len(library), [256])
    request = parse_request(msgspec.json.encode(chat(tools=tools(1))), ChatRequest)

    def seconds(start, token, stops, count):
        params, output = (
            SamplingParams(max_tokens=count, stop=tuple(stops)),
            outputs.of(request, [0]),
        )
        transcript = Transcript(tokenizer, [0], params, output)
        began = time.thread_time()
        transcript.replay([*start.encode(), *[token] * count])
        return time.thread_time() - began

    for name, text in TEXTS.items():
        small, large = seconds(*text, 4000), seconds(*text, 40_000)
        yield (
            large <= 10 * NOISE * small,
            f"4000 and 40000 tokens of {name}: {small:.2f} and {large:.2f} s",
        )


def growth_in_a_cluster():
    for name, (usual, request) in JOBS.items():
        with capped_cluster(request(usual // 10)) as cluster:
            small, large = (cost_of(cluster, request(size)) for size in (usual, 10 * usual))
        yield (
            small.status == large.status == 200
            and large.seconds <= 10 * NOISE * small.seconds
            and large.mib <= 10 * (small.mib + SLACK_MIB)
            and large.hold_ms <= LONGEST_HOLD_MS,
            f"{usual} and {10 * usual} {name}: status {small.status} and {large.status}, "
            f"{small.seconds:.2f} and {large.seconds:.2f} s, {small.mib:.0f} and "
            f"{large.mib:.0f} MiB; a loop was held for {large.hold_ms:.0f} ms",
        )
    with capped_cluster(chat()) as cluster:
        for name, request in REFUSED.items():
            cost = cost_of(cluster, request())
            yield (
                cost.status == 400 and cost.seconds < 0.5 and cost.hold_ms <= LONGEST_HOLD_MS,
                f"{name}: status {cost.status} for {cost.seconds:.2f} s and {cost.mib:.0f} MiB; "
                f"a loop was held for {cost.hold_ms:.0f} ms",
            )


@contextmanager
def capped_cluster(warm_up):
    """Each job has its own, or it would fit in memory that an earlier one had freed."""
    # With a sliding window the model's own work is linear, so any faster growth is ours.
    model = default_model(family="mistral", max_position_embeddings=1 << 17)
    cache = {"max_tokens": 1 << 18, "poison_freed_blocks": False}
    settings = {"kv_cache_config": cache, "max_num_tokens": 512}
    with Cluster(model=model, secure=False, log_level="warning", **settings) as cluster:
        cost_of(cluster, warm_up)
        for process in processes_of(cluster):
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + MEMORY_CAP,) * 2)
        yield cluster
        cluster.wait_clean()


def cost_of(cluster, fields):
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    usual = {"max_tokens": 2, "temperature": 0, "ignore_eos": True, "cache_salt": new_id()}
    body, processes = msgspec.json.encode(usual | fields), processes_of(cluster)
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets its peak
    peaks, seconds = list(map(peak_mib, processes)), sum(map(cpu_seconds, processes))
    done = threading.Event()
    with ThreadPoolExecutor() as threads, closing(connect(cluster.coordinator)) as connection:
        holds = [threads.submit(longest_hold, server, done) for server in cluster.servers]
        try:
            connection.request("POST", path, body)
            response = connection.getresponse()
            is_whole = b'"error"' not in response.read()[-1000:]
        finally:
            done.set()
    return Cost(
        response.status if is_whole or response.status != 200 else 500,
        sum(map(cpu_seconds, processes)) - seconds,
        max(peak_mib(process) - peak for process, peak in zip(processes, peaks, strict=True)),
        1000 * max(hold.result() for hold in holds),
    )


def longest_hold(server, done):
    """The longest wait for `/live`, but for the time in which the process had no core."""
    process, longest = psutil.Process(server.pid), 0
    with closing(connect(server)) as connection:
        while not done.is_set():
            wall, cpu = time.perf_counter(), cpu_seconds(process)
            connection.request("GET", "/live")
            connection.getresponse().read()
            longest = max(longest, min(time.perf_counter() - wall, cpu_seconds(process) - cpu))
            done.wait(0.01)
    return longest


def connect(server):
    return http.client.HTTPConnection("127.0.0.1", server.port, timeout=600)


def processes_of(cluster):
    return [psutil.Process(server.pid) for server in cluster.servers]


def cpu_seconds(process):
    # The clock that clock_getcpuclockid(3) gives, which is finer than /proc's ticks of 10 ms.
    return time.clock_gettime(~process.pid << 3 | 2)


def peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
