"""`kvrelay demo`: one hand-off that works, and one that is lost and cleans up after itself."""

import time
from collections.abc import Callable
from typing import Annotated, Any

import typer
from rich.console import Console

from kvrelay.console.options import Device, Model, given, require_torch
from kvrelay.core.config import load_config
from kvrelay.core.errors import KVRelayError
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.server import wait_until
from kvrelay.testing.client import Call, text_of
from kvrelay.testing.server import Server

Cluster = LocalCluster[Server]
Ask = Callable[..., Call]

_TIMEOUT_MS = 3000
_MAX_TOKENS = 64
_TRANSPORTS = {"cma": "cma (a zero-copy read by UCX)"}
_QUESTION = "What is the capital of France, and what is it known for? Be brief."


def demo(
    model: Model = None,
    device: Device = None,
    prompt: Annotated[str, typer.Option(help="What to ask the model.")] = _QUESTION,
    tiny: Annotated[
        bool, typer.Option("--tiny", help="Use a tiny random model: gibberish, but no download.")
    ] = False,
) -> None:
    """Start a cluster, stream an answer, then lose a request and watch its blocks come back."""
    require_torch()
    if tiny:
        from kvrelay.testing.models import default_model

        model = str(default_model())

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    settings = {
        **given(model=model, device=device),
        "enable_fault_injection": True,
        "max_retries": 0,  # or the lost request would simply be retried
        "kv_cache_config": {"max_tokens": 4096},
        "cache_transceiver_config": {"kv_transfer_timeout_ms": _TIMEOUT_MS},
    }
    config = load_config(None, settings)
    console.print(f"1. Start a coordinator and two workers with {config.model}", style="bold")
    console.print("   (the first run downloads the model)" if not tiny else "   (random weights)")
    cluster = LocalCluster(Server, config, ctx=1, gen=1)
    with console.status("loading"):
        cluster.start()
    with cluster:
        for server in cluster.servers:
            console.print(f"   {server.role:<12} {server.url}  pid {server.pid}")
        try:
            ask = _asker(cluster, prompt)
            _answer(cluster, console, ask, prompt)
            _lose_one(cluster, console, ask)
        except (AssertionError, TimeoutError) as error:
            raise KVRelayError(str(error)) from None
        console.print("\n4. Stop", style="bold")
        codes = {server.role: server.terminate() for server in cluster.servers}
        console.print("   " + ", ".join(f"{role} exited {code}" for role, code in codes.items()))


def _asker(cluster: Cluster, prompt: str) -> Ask:
    """Asks as a chat if the model has a template. Finding out also connects the two workers."""
    forms: dict[str, dict[str, Any]] = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": prompt}]},
        "/v1/completions": {"prompt": prompt},
    }
    for path, body in forms.items():
        reply = cluster.coordinator.post(path, body | {"max_tokens": 1, "cache_salt": "warm-up"})
        if reply.status == 200:
            break
    reply.ok()
    body = {**body, "max_tokens": _MAX_TOKENS, "temperature": 0}
    return lambda **fields: cluster.coordinator.call("POST", path, body | fields)


def _answer(cluster: Cluster, console: Console, ask: Ask, prompt: str) -> None:
    console.print("\n2. Prefill on ctx, hand the KV cache over, decode on gen", style="bold")
    console.print(f"   > {prompt}\n   ", end="")
    call = ask(stream=True, return_timings=True)
    timings: dict[str, Any] = {}
    for event in call.events():
        for choice in event.get("choices", ()) if isinstance(event, dict) else ():
            text = "".join(c if c.isprintable() else " " for c in text_of(choice))
            console.print(text, end="", style="cyan")
            timings = choice.get("timings") or timings
    call.reply().ok()
    transport = timings["transport"]
    console.print(
        f"\n   hand-off: {timings['transfer_bytes']:,} bytes in {timings['transfer_ms']:.1f} ms "
        f"over {_TRANSPORTS.get(transport, transport)}, "
        f"after {timings['prefill_ms']:.0f} ms of prefill"
    )
    computed = cluster.gen[0].stats()["tokens"]["prefilled"]
    console.print(f"   prompt tokens that gen computed itself: {computed}")


def _lose_one(cluster: Cluster, console: Console, ask: Ask) -> None:
    console.print("\n3. Drop a request between the two legs, and tell no one", style="bold")
    (ctx,) = cluster.ctx

    def count_held() -> int:
        return int(ctx.stats()["blocks"]["held"])

    wait_until(lambda: not count_held(), "the first lease to end")
    cluster.coordinator.inject("coordinator.handoff", "drop", count=1)
    call = ask()
    held = wait_until(count_held, "ctx to hold blocks")
    start = time.monotonic()
    console.print(f"   0.00 s  blocks held on ctx: {held}; kv_transfer_timeout_ms: {_TIMEOUT_MS}")
    wait_until(lambda: not count_held(), "the blocks to come back")
    seconds, stats = time.monotonic() - start, ctx.stats()
    console.print(
        f"   {seconds:.2f} s  blocks held on ctx: {stats['blocks']['held']}; "
        f"freed by leases that timed out: {stats['transfers']['timed_out']}"
    )
    reply = call.reply()
    console.print(f"   the client got {reply.status} {reply.code}")
