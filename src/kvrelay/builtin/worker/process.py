"""A worker's life as a process: load, serve, drain on a signal, exit."""

import asyncio
import gc
import itertools
import logging
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import uvloop
from aiohttp import web

from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.core.config import ClusterConfig, ProcessConfig, Role
from kvrelay.core.errors import KVRelayError, Unavailable
from kvrelay.core.tasks import first_of
from kvrelay.http.logs import configure_logging
from kvrelay.http.server import HttpServer, stop_signal
from kvrelay.http.sockets import listen

if TYPE_CHECKING:
    from kvrelay.builtin.model.runner import Runner
    from kvrelay.node.engine import Abilities

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 15


def serve(config: ClusterConfig, role: Role, port: int) -> None:
    """Run a worker until SIGTERM or SIGINT has drained it. A second signal cuts the drain short."""
    section = config.section(role)
    with listen(section, port) as listener:
        configure_logging(section, f"{role}:{listener.getsockname()[1]}")
        with ThreadPoolExecutor(1, "model") as thread:
            uvloop.run(_serve(config, role, listener, thread))


async def _serve(
    cluster: ClusterConfig, role: Role, listener: socket.socket, thread: ThreadPoolExecutor
) -> None:
    loop, stop = asyncio.get_running_loop(), stop_signal()
    placeholder = HttpServer(cluster.section(role))
    placeholder.route("*", "/{anything:.*}", _still_loading, "open")
    await placeholder.start(listener.dup())
    progress = asyncio.create_task(_report_loading(cluster.section(role).model))
    try:
        loading = loop.run_in_executor(thread, _load, cluster, role)
        await first_of(asyncio.shield(loading), stop.wait())
        if not loading.done():
            _exit_now(0)
        abilities, tokenizer, runner = loading.result()
    finally:
        progress.cancel()
        await placeholder.stop()

    from kvrelay.builtin.worker.worker import BuiltinWorker

    on_model_thread = partial(loop.run_in_executor, thread)
    worker = BuiltinWorker(cluster, abilities, tokenizer, runner, on_model_thread)
    try:
        await worker.start(listener)
        gc.freeze()  # or each full collection would walk all of torch and transformers
        await first_of(asyncio.shield(worker.failure), stop.wait())
        if not worker.failure.done():
            stop.clear()
            await first_of(asyncio.shield(worker.failure), stop.wait(), worker.retire())
        if worker.failure.done():
            raise worker.failure.result()
    finally:
        if not await worker.shutdown():
            log.warning("exiting in the middle of a step that does not end")
            _exit_now(int(worker.failure.done()))


def _load(cluster: ClusterConfig, role: Role) -> "tuple[Abilities, Tokenizer, Runner]":
    """On the model's thread, imports too, so that the process answers probes and signals."""
    from kvrelay.builtin.model.host import ranks_on_host
    from kvrelay.builtin.model.runner import Runner
    from kvrelay.node.engine import Abilities

    config = cluster.section(role)
    _adopt_hugging_face_logs(config)
    abilities = Abilities(
        config=config,
        roles=cluster.roles_of(role),
        lends=cluster.pulls_prefixes,
        borrows=cluster.pulls_prefixes,
        max_batch_size=config.max_batch_size,
        max_num_tokens=config.max_num_tokens,
    )
    runner = Runner(
        config,
        host_ranks=ranks_on_host(cluster, role),
        sides=abilities.sides,
        on_rank_death=_end_with_rank,
    )
    try:
        return abilities, Tokenizer.load(config), runner
    except BaseException:
        runner.shutdown()
        raise


def _adopt_hugging_face_logs(config: ProcessConfig) -> None:
    """Its libraries write past our handler, and draw bars that only a terminal can show."""
    from transformers.utils.logging import disable_progress_bar

    for library in map(logging.getLogger, ("transformers", "huggingface_hub")):
        library.handlers.clear()
        library.propagate = True
    if config.log_format == "json" or not sys.stderr.isatty():
        disable_progress_bar()


async def _report_loading(model: str) -> None:
    log.info("loading %s", model)
    for seconds in itertools.count(_PROGRESS_SECONDS, _PROGRESS_SECONDS):
        await asyncio.sleep(_PROGRESS_SECONDS)
        log.info("still loading after %d s", seconds)


async def _still_loading(http: web.Request) -> web.Response:
    raise Unavailable("the model is still loading")


def _end_with_rank(error: KVRelayError) -> None:
    # The other ranks may be stuck in a collective. Peers see the connections close, as for a crash.
    log.error("%s", error)
    _exit_now(1)


def _exit_now(code: int) -> NoReturn:
    """For when the model's thread cannot be interrupted, and an orderly exit would wait for it."""
    logging.shutdown()
    os._exit(code)
