"""The routers under test, each a process of its own that is pinned to one core."""

import asyncio
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from kvrelay.bench.coordinator.mock import MockWorker
from kvrelay.core.config import Role
from kvrelay.core.errors import KVRelayError, TransferError
from kvrelay.http.client import Client
from kvrelay.launch import launcher
from kvrelay.launch.host import reserve_port

_START_SECONDS = 60


@dataclass
class RouterProcess:
    client: Client
    process: psutil.Process

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system


def connect(url: str) -> Client:
    return Client(url, url, {}, connect_timeout=30)


@asynccontextmanager
async def kvrelay(
    workers: list[MockWorker], policy: str, core: int, engine: str = "kvrelay"
) -> AsyncIterator[RouterProcess]:
    def section(role: Role) -> dict[str, object]:
        urls = [worker.url for worker in workers if worker.role == role]
        side_ports = urls if engine == "vllm" else []
        return {"urls": urls, "admin_urls": side_ports, "router": {"type": policy}}

    settings = {
        "engine": engine,
        "schedule_style": "context_first",  # as the peer's legs go
        "skip_tokenizer_init": True,
        "log_level": "error",
        "drain_timeout_ms": 1,
        "max_concurrent_requests": 1 << 20,
        "context_servers": section("ctx"),
        "generation_servers": section("gen"),
    }
    with tempfile.TemporaryDirectory() as folder, reserve_port() as holder:
        file, port = Path(folder, "cluster.yaml"), holder.getsockname()[1]
        file.write_text(yaml.safe_dump(settings))
        command = [sys.executable, "-m", "kvrelay", "coordinator", "-c", str(file)]
        async with _running([*command, "--port", str(port)], port, "/health", core) as router:
            yield router


@asynccontextmanager
async def vllm_router(
    program: str, workers: list[MockWorker], core: int
) -> AsyncIterator[RouterProcess]:
    flags, port = vllm_router_flags((worker.role, f"http://{worker.url}") for worker in workers)
    async with _running([program, *flags], port, "/readiness", core) as router:
        yield router


def vllm_router_flags(workers: Iterable[tuple[str, str]]) -> tuple[list[str], int]:
    """For workers given by role and URL. Also returns the free port that the flags name."""
    with reserve_port() as one, reserve_port() as other:
        port, metrics_port = one.getsockname()[1], other.getsockname()[1]
    flags = ["--vllm-pd-disaggregation", "--policy", "round_robin"]
    for role, url in workers:
        flags += ["--prefill" if role == "ctx" else "--decode", url]
    flags += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "error"]
    flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    return [*flags, "--worker-startup-check-interval", "1"], port


@asynccontextmanager
async def _running(
    command: list[str], port: int, probe: str, core: int
) -> AsyncIterator[RouterProcess]:
    output = tempfile.TemporaryFile("w+")  # noqa: SIM115
    env = {key: value for key, value in os.environ.items() if not key.startswith("KVRELAY_")}
    process = launcher.execute(command, env=env, output=output.fileno())
    os.sched_setaffinity(process.pid, {core})
    client = connect(f"127.0.0.1:{port}")
    try:
        for _ in range(_START_SECONDS * 10):
            if not process.running:
                output.seek(0)
                raise KVRelayError(f"{command[0]} exited:\n{output.read()[-2000:]}")
            with suppress(TransferError):
                if (await client.fetch("GET", probe, _START_SECONDS))[0] == 200:
                    break
            await asyncio.sleep(0.1)
        else:
            raise KVRelayError(f"{command[0]} was not ready within {_START_SECONDS} s")
        yield RouterProcess(client, psutil.Process(process.pid))
    finally:
        client.abort("finished")
        process.signal(signal.SIGKILL)
        process.wait()
        output.close()
