"""Times the first token beside SGLang's NIXL back end on one GPU, and then runs chaos there.

Run it as `KVRELAY_TEST_DEVICE=cuda python -m tests.sglang.beside_nixl`, in a network namespace.
Every pair gets both legs of a request at once, as from SGLang's router. With `--full-size` the
model has all of Llama 3 8B's layers, so the card holds only the pairs that use `cuda_ipc`.

The servers use CUDA graphs, as SGLang does by default. Without them a prefill's time is the CPU's,
which on a shared host varies by far more than the back ends differ.
"""

import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from kvrelay.core.urls import port_of
from kvrelay.launch.host import reserve_ports
from kvrelay.testing import default_model
from kvrelay.testing.chaos import run_chaos
from tests.sglang.servers import DEVICE, by_hand, fresh_prompt, sglang_cluster, wait_started

# The KV of Llama 3 8B, which is 128 KiB a token, with few weights.
MODEL = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8}
MODEL |= {"head_dim": 128, "hidden_size": 512, "initializer_range": 0.03}
FULL_SIZE = {"num_attention_heads": 32, "hidden_size": 4096, "intermediate_size": 14336}
LENGTHS, ROUNDS, SLOW_ROUNDS = (256, 2048, 8192), 61, 3
if DEVICE == "cpu":  # only to try this file out
    MODEL, FULL_SIZE, LENGTHS, ROUNDS = {"head_dim": 64}, {"hidden_size": 256}, (64, 256), 3
TRANSPORTS = {"cuda_ipc": {}, "tcp": {"UCX_TLS": "tcp,cuda_copy,self"}}
# Without these, UCX would not copy between two processes by CUDA IPC.
FOR_NIXL = {"UCX_MM_ERROR_HANDLING": "y", "UCX_CMA_MEMORY_INVALIDATE": "y"}
FOR_NIXL |= {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on", "UCX_WARN_UNUSED_ENV_VARS": "n"}
FEW_GRAPHS = ["--cuda-graph-bs-prefill", "256", "2048", "--cuda-graph-bs-decode", "1", "16"]
FAULTS = ["ctx.send", "ctx.chunk", "ctx.commit", "gen.pull", "client:disconnect"]
KILLS = ["ctx:kill", "gen:kill"]

began = time.monotonic()


def say(*words):
    print(f"{time.monotonic() - began:4.0f} s:", *words, flush=True)


def generate(pair, prompt, tokens=2, **fields):
    """The milliseconds to the first token, and the answer's last event."""
    ctx, port, gen = pair
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port}
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    body = room | {"bootstrap_room": random.getrandbits(62), "input_ids": prompt, "stream": True}
    body = json.dumps(body | {"sampling_params": sampling} | fields).encode()
    sent = time.perf_counter()
    prefill, decode = (server.call("POST", "/generate", body, timeout=200) for server in (ctx, gen))
    next(decode.events())
    ms = 1000 * (time.perf_counter() - sent)
    last = decode.reply().ok().events[-2]
    prefill.reply()
    if last["meta_info"]["finish_reason"]["type"] != "length":
        raise AssertionError(last["meta_info"]["finish_reason"])
    return ms, last


def warm_up(pair, prompts, tries=8):
    """The log probabilities of its answers. A step that compiles kernels may outlast a timeout."""
    try:
        answers = [generate(pair, prompt, 8, return_logprob=True)[1] for prompt in prompts]
    except AssertionError as error:
        if not tries:
            raise
        say("while warming up:", error)
        return warm_up(pair, prompts, tries - 1)
    return [score for each in answers for score, *_ in each["meta_info"]["output_token_logprobs"]]


def measure(pairs):
    prompts = [fresh_prompt(length) for length in (17, *LENGTHS)]
    with ThreadPoolExecutor(len(pairs)) as threads:
        scores = list(threads.map(lambda pair: warm_up(pair, prompts), pairs.values()))
    gap = max(max(each) - min(each) for each in zip(*scores, strict=True))
    say(f"the pairs' {len(scores[0])} log probabilities differ by at most {gap:.5f}")
    for length in LENGTHS:
        times = {name: [] for name in pairs}
        for turn in range(ROUNDS // 3 if "nixl over tcp" in pairs else ROUNDS):
            for name in random.sample([*pairs], len(pairs)):
                if turn < SLOW_ROUNDS or name != "nixl over tcp":
                    times[name].append(generate(pairs[name], fresh_prompt(length))[0])
        for name, each in times.items():
            spread = f"{min(each):.1f} to {max(each):.1f} in {len(each)}"
            say(f"{length} tokens, {name}: median {statistics.median(each):.1f} ms ({spread})")
        wins = [ours < theirs for ours, theirs in zip(*times.values(), strict=False)]
        say(f"{length} tokens: kvrelay was sooner in {sum(wins)} of {len(wins)} turns")


@contextmanager
def frozen(servers):
    """An idle server spins, and would take a core from those that are timed."""
    processes = [psutil.Process(server.pid) for server in servers]
    processes += [child for each in processes for child in each.children(recursive=True)]
    for each in processes:
        each.suspend()
    try:
        yield
    finally:
        for each in processes:
            each.resume()


def start_nixl(stack, cluster, transport):
    port, servers = reserve_ports(1, stack), []
    flags = "--disaggregation-transfer-backend=nixl", f"--disaggregation-bootstrap-port={port}"
    for like, mode in (cluster.ctx[0], "prefill"), (cluster.gen[0], "decode"):
        name, own = f"nixl-{mode}-{transport}", f"--disaggregation-mode={mode}"
        server = by_hand(like, name, *flags, own, env=FOR_NIXL | TRANSPORTS[transport])
        servers.append(stack.enter_context(server))
    return servers[0], port, servers[1]


def enlarged(model, folder):
    """SGLang draws this one's weights, which would take long to write and to read."""
    shutil.copytree(model, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*tensors"))
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | FULL_SIZE))
    return {"model": folder, "load_format": "dummy"}


def main(folder, is_full_size):
    model = default_model(max_position_embeddings=16384, **MODEL)
    transports = ["cuda_ipc"] if is_full_size else [*TRANSPORTS]
    cluster = sglang_cluster(
        [{}] * len(transports),
        [{}] * len(transports),
        flags=["--max-total-tokens=20480", "--mem-fraction-static=0.9", *FEW_GRAPHS],
        enable_cuda_graphs=DEVICE == "cuda",
        max_seq_len=9000,
        max_num_tokens=2048,
        max_retries=4,
        num_threads=1,
        **enlarged(model, folder) if is_full_size else {"model": str(model)},
    )
    pairs, stock = {}, []
    with ExitStack() as stack:
        for ctx, gen, transport in zip(cluster.ctx, cluster.gen, transports, strict=True):
            for server in ctx, gen:
                server.launch.env |= TRANSPORTS[transport]
            pairs[f"kvrelay over {transport}"] = ctx, port_of(ctx.admin_url), gen
            pairs[f"nixl over {transport}"] = pair = start_nixl(stack, cluster, transport)
            stock += pair[::2]
        say("starting")
        stack.enter_context(cluster)  # on an error, it adds its servers' last lines
        say("kvrelay's servers are up")
        try:
            wait_started(*stock)
            for transport in transports:
                own = {name: pair for name, pair in pairs.items() if name.endswith(transport)}
                with frozen([s for name in pairs.keys() - own for s in pairs[name][::2]]):
                    measure(own)
                    say("links:", own[f"kvrelay over {transport}"][2].stats()["links"])
        except Exception as error:  # chaos is still worth running
            say(f"FAILED: {repr(error)[-600:]}")
        if is_full_size:
            return
        for server in stock:
            server.kill()
        cluster.wait_in_rotation(*cluster.workers)
        for kinds, requests, rate in (FAULTS, 48, 0.3), (KILLS, 40, 0.05):
            report = run_chaos(cluster, requests=requests, rate=rate, kinds=kinds, margin=0.05)
            totals = {name: n for name, n in report.summary().items() if name != "kinds"}
            say(f"chaos with {kinds}:", "FAILED" if report.problems() else "passed", totals)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder, "--full-size" in sys.argv)
