"""A node on a thread of its own, so that no step of its engine holds a transfer up."""

import queue
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from kvrelay.core.errors import TransferError
from kvrelay.core.ticket import Ticket
from kvrelay.http.server import HttpServer
from kvrelay.http.sockets import listen
from kvrelay.node.admin import AdminRoutes
from kvrelay.node.dispatch import Dispatcher, Tables
from kvrelay.node.node import Node
from kvrelay.node.orders import AboutKV, Finish, Order, Results
from kvrelay.node.ranks import RankSockets
from kvrelay.transfer.blocking import LoopThread
from kvrelay.transfer.protocol.ports import Event

_SHUTDOWN_SECONDS = 5
_FINISH_SECONDS = 0.001


class NodeThread:
    """The engine submits orders, and polls for results. Its methods are for the engine's thread."""

    blank_ticket: Ticket | None = None  # the sender's, but for a transfer id

    def __init__(self, node: Node, ranks: RankSockets, tables: Tables, admin_port: int) -> None:
        self._node = node
        self._weight_changes = 0
        self._failure: Exception | None = None
        self._started, self._thread = AsyncExitStack(), LoopThread()
        try:
            self._thread.run(self._start(ranks, tables, admin_port))
        except BaseException:
            self.shutdown()
            raise

    def submit(self, orders: list[Order], fence: Event | None) -> None:
        """Call it before every step. `fence` follows the last kernel that can touch the blocks."""
        if self._failure:  # the engine would wait for ever for the orders that were left undone
            raise self._failure
        weights = self._node.identity.weights
        orders = [self._bound_to_weights(order) for order in orders]
        if weights and weights.changes != self._weight_changes:
            self._weight_changes = weights.changes
            self.call_soon(self._dispatcher.end_prefills)
        if orders:
            self.call_soon(lambda: self._obey(orders, fence))
        if any(isinstance(order, Finish) for order in orders):  # a decoder waits, so lend the GIL
            self.call_soon((obeyed := threading.Event()).set)
            obeyed.wait(_FINISH_SECONDS)

    def poll(self, wait: float = 0) -> Results:
        """What has ended since the last call. It waits up to `wait` seconds for a first load."""
        results, sent, loaded = Results(), self._dispatcher.sent, self._dispatcher.loaded
        with suppress(queue.Empty):
            while True:
                load, wait = loaded.get(bool(wait), wait), 0
                if load is None:  # from `wake`
                    continue
                key, payload = load
                results.loaded.add(key)
                if payload is None:
                    results.failed.add(key)
                else:
                    results.payloads[key] = payload
        while not sent.empty():
            results.sent.add(sent.get())
        return results

    def wake(self) -> None:
        """End the wait of a `poll`, from any thread."""
        self._dispatcher.loaded.put(None)

    def call_soon(self, work: Callable[[], None]) -> None:
        """On the node's thread. If it raises, so does the next `submit`."""

        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._failure = error

        self._thread.loop.call_soon_threadsafe(guarded)

    def shutdown(self) -> None:
        with suppress(TimeoutError, TransferError):  # the latter, if it has been shut down before
            self._thread.run(self._started.aclose(), _SHUTDOWN_SECONDS)
        self._thread.stop()

    async def _start(self, ranks: RankSockets, tables: Tables, admin_port: int) -> None:
        node, started = self._node, self._started
        listener = started.enter_context(listen(node.abilities.config, admin_port))
        server = HttpServer(node.abilities.config)
        started.push_async_callback(node.shutdown)
        await node.start(ranks, server.faults)
        if sender := node.transceivers.sender:
            self.blank_ticket = sender.ticket_for("blank")
        self._dispatcher = Dispatcher(node, AdminRoutes(server, node), tables)
        await server.start(listener)
        started.push_async_callback(server.stop)
        started.callback(node.events.close)

    def _bound_to_weights(self, order: Order) -> Order:
        if not isinstance(order, AboutKV):
            return order
        return replace(order, digest=self._node.identity.digest_of(order.digest, order.adapter))

    def _obey(self, orders: list[Order], fence: Event | None) -> None:
        for order in orders:
            self._dispatcher.obey(order, fence)
