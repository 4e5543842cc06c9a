"""Measures the link between two hosts with real hand-offs. One host listens, and sends."""

import asyncio
import contextlib
import socket
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
import torch

from kvrelay.cli.doctor.findings import Finding
from kvrelay.cli.doctor.trial import TrialPool
from kvrelay.core.config import WorkerConfig, cluster_secret
from kvrelay.core.errors import ConfigError, KVRelayError
from kvrelay.core.network import check_bind
from kvrelay.core.tls import credentials, dialling, explain
from kvrelay.http.server import stop_signal
from kvrelay.transfer import Receiver, Sender, Ticket
from kvrelay.transfer.data.choice import bars_rdma
from kvrelay.transfer.transport.environment import rdma_adapters

_WARM_UPS = 3
_RUNS = _WARM_UPS + 5
_PATIENCE_SECONDS = 60
_PORTS = "let this host reach the peer's doctor, its control_port and its ucx_port_range"


class _Offer(msgspec.Struct):
    device: str
    tickets: list[Ticket]


class Speed(NamedTuple):
    gigabytes_per_second: float
    transport: str
    source_device: str

    def __str__(self) -> str:
        return f"{self.gigabytes_per_second:.2f} GB/s over {self.transport}"


def device_of(worker: WorkerConfig) -> str:
    if worker.device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if worker.device != "cpu" and not torch.cuda.is_available():
        raise ConfigError(f"the device is {worker.device}, but torch finds no CUDA device")
    return worker.device


async def listen(host: str, port: int, ctx: WorkerConfig, say: Callable[[str], None]) -> None:
    """Serve one peer at a time, until a signal. Only made-up KV can be read from here."""
    secret, is_open, device = cluster_secret(), ctx.allow_insecure_bind, device_of(ctx)
    check_bind(host, is_allowed=bool(secret or is_open), credential="KVRELAY_CLUSTER_SECRET")
    trial, turn = TrialPool(device, is_source=True), asyncio.Lock()
    tables, tokens = trial.tables, trial.num_tokens

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        here, peer = writer.get_extra_info("sockname")[0], writer.get_extra_info("peername")[0]
        start = partial(
            Sender.start,
            trial.pool(),
            config=ctx.cache_transceiver_config,
            host=here,
            secret=secret,
            allow_insecure_bind=is_open,
            tls=ctx.tls,
        )
        try:
            async with turn, await start() as sender:
                leases = [
                    sender.offer(tables, num_tokens=tokens, digest=b"", free=lambda: None)
                    for _ in range(_RUNS)
                ]
                offer = {"device": device, "tickets": [lease.ticket for lease in leases]}
                writer.write(msgspec.json.encode(offer) + b"\n")
                await asyncio.wait_for(reader.read(1), _RUNS * _PATIENCE_SECONDS)
                say(f"{peer} collected {sender.stats.completed} of {_RUNS} hand-offs")
        except (KVRelayError, OSError) as error:
            say(f"{peer}: {str(error) or 'it fell silent'}")
        finally:
            writer.close()

    context = credentials(ctx.tls).for_members if ctx.tls else None
    try:
        server = await asyncio.start_server(serve, host, port, ssl=context)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    stopped = stop_signal()
    name = socket.gethostname() if host in ("0.0.0.0", "::") else host
    address = f"{name}:{server.sockets[0].getsockname()[1]}"
    say(f"Listening. On the other host, run: kvrelay doctor --peer {address}")
    await stopped.wait()
    server.close()


async def pull(host: str, port: int, device: str, gen: WorkerConfig) -> Speed:
    """Collect a listener's hand-offs, and check every byte of each."""
    trial, seconds = TrialPool(device, is_source=False), []
    async with contextlib.AsyncExitStack() as held:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            reader, writer = await asyncio.open_connection(host, port, ssl=dialling(gen.tls))
            held.callback(writer.close)
            offer = msgspec.json.decode(await reader.readline(), type=_Offer)
        receiver = await Receiver.start(
            trial.pool(), config=gen.cache_transceiver_config, secret=cluster_secret(), tls=gen.tls
        )
        held.push_async_callback(receiver.shutdown)
        for claim in list(map(receiver.claim, offer.tickets)):
            trial.erase()
            claim.pull(trial.tables, num_tokens=trial.num_tokens, digest=b"", free=lambda: None)
            seconds.append((receipt := await claim.promise).seconds)
            trial.check()
    rate = trial.nbytes / statistics.median(seconds[_WARM_UPS:]) / 1e9
    return Speed(rate, receipt.transport, offer.device)


async def measure(host: str, port: int, gen: WorkerConfig) -> Finding:
    device = device_of(gen)
    try:
        speed = await pull(host, port, device, gen)
    except (msgspec.DecodeError, ValueError):
        return Finding("problem", "link", f"{host}:{port} is not a `kvrelay doctor --listen`")
    except (KVRelayError, OSError) as error:
        cause = f"{host}:{port}: {explain(error) if str(error) else 'no answer'}"
        return Finding(
            "problem", "link", cause, (_PORTS, "give both the same secret, and `tls` or none")
        )
    text = f"{speed}, from {speed.source_device:.10} on {host} to {device} here, bytes checked"
    if speed.transport == "tcp" and (adapters := rdma_adapters()):
        mend = "run `kvrelay doctor` on both hosts, and see what it says of UCX"
        if bars_rdma(gen.tls):
            mend = (
                "RDMA is not encrypted: set tls.trusted_fabric if nobody else can read the fabric"
            )
        return Finding("warning", "link", f"{text}; {', '.join(adapters)} stayed idle", (mend,))
    return Finding("ok", "link", text)
