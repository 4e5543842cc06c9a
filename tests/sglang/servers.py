"""Clusters of real SGLang servers, and a plain server to compare them with."""

import json
import os
import random
import sys
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from kvrelay.integrations.sglang import launch
from kvrelay.launch import launcher
from kvrelay.launch.host import reserve_port
from kvrelay.testing import Cluster, Server, wait_until

DEVICE = os.environ.get("KVRELAY_TEST_DEVICE", "cpu")
IS_OLDER = version("sglang").startswith("0.")
PAGE = 16
TIMEOUT = 5  # kv_transfer_timeout_ms, in seconds
SECRET = os.urandom(16).hex()
ENVIRONMENT = {
    "KVRELAY_CLUSTER_SECRET": SECRET,
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",  # these two would add a minute to each crash
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
    "TORCH_COMPILE_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}
FLAGS = ["--sampling-backend=pytorch", "--disable-flashinfer-autotune"]
if DEVICE == "cpu":
    ENVIRONMENT |= {
        "PYTHONPATH": f"{Path(__file__).with_name('cpu')}:{os.environ.get('PYTHONPATH', '')}",
        "SGLANG_USE_CPU_ENGINE": "1",
        "TRITON_INTERPRET": "1",  # for the kernels that give out pages
    }
    FLAGS += ["--attention-backend=torch_native", "--grammar-backend=llguidance", "--sleep-on-idle"]
    if IS_OLDER:
        ENVIRONMENT["SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX"] = "0"  # it needs CUDA
    else:
        FLAGS += ["--disaggregation-decode-retraction-backup=cpu_tensor"]
else:
    FLAGS += ["--attention-backend=triton", "--grammar-backend=none"]


def sglang_cluster(ctx=({},), gen=({},), env=None, flags=(), **settings):
    """Each ctx prefills in several chunks."""
    usual = {
        "device": DEVICE,
        "dtype": "float32" if DEVICE == "cpu" else "float16",
        "max_retries": 0,
        "max_seq_len": 1024,
        "max_num_tokens": 128,
        "max_batch_size": 16,
        "enable_cuda_graphs": False,
        "worker_timeout_ms": 20_000,  # a starting server takes whole cores from the others
        "kv_cache_config": {"tokens_per_block": PAGE},
        "cache_transceiver_config": {"kv_transfer_timeout_ms": 1000 * TIMEOUT},
    }
    ctx, gen = (
        [own | {"engine_args": [*FLAGS, *flags, *own.get("engine_args", ())]} for own in role]
        for role in (ctx, gen)
    )
    env = ENVIRONMENT | (env or {})
    cluster = Cluster(engine="sglang", ctx=ctx, gen=gen, env=env, fork=False, **usual | settings)
    # SGLang 0.5.17 fails on /tokenize if the tokenizer states no limit.
    limits = Path(cluster.config.model, "tokenizer_config.json")
    limits.write_text(json.dumps(json.loads(limits.read_text()) | {"model_max_length": 16384}))
    for worker in cluster.workers:  # a CPU server wants cores named for each rank
        ranks = worker.launch.config.section(worker.role).tensor_parallel_size
        worker.launch.env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * ranks)
    return cluster


@contextmanager
def by_hand(like, name, *flags, env=None):
    """SGLang's own command, with the flags of the worker `like` but none for a hand-off."""
    section, log_file = like.launch.config.section(like.role), like.launch.log_file.with_stem(name)
    with reserve_port() as holder, log_file.open("w") as log:
        url = f"http://127.0.0.1:{(port := holder.getsockname()[1])}"
        argv = [sys.executable, "-m", "sglang.launch_server", *launch.arguments(section, port)]
        theirs = {k: v for k, v in launch.environment(section, port).items() if "KVRELAY" not in k}
        server = Server(like.role, name, url, url, SECRET)
        env = theirs | like.launch.env | (env or {})
        server.process = launcher.execute([*argv, *flags], env=env, output=log.fileno())
        server.log = log_file.read_text
        try:
            yield server
        finally:
            server.kill()


def wait_started(*servers):
    for server in servers:
        wait_until(lambda s=server: s.is_healthy() or not s.process.running, timeout=1800)
        assert server.is_healthy(), server.log()[-4000:]


@contextmanager
def with_plain_server(cluster):
    """Starts the cluster, and beside it a server that does both roles by itself."""
    with by_hand(cluster.gen[0], "plain", f"--admin-api-key={SECRET}") as plain, cluster:
        wait_started(plain)
        yield plain


def fresh_prompt(length):
    """Unseeded, so that no server has it cached."""
    return random.choices(range(32, 127), k=length)


def update(server, folder):
    """SGLang empties its cache too, which it can do only once it is idle."""
    server.post("/pause_generation", {"mode": "abort"}, timeout=600).ok()
    server.post("/update_weights_from_disk", {"model_path": str(folder)}, timeout=600).ok()
    server.post("/continue_generation", {}).ok()
