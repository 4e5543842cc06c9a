"""Work that no request awaits, whose exceptions must not pass unnoticed."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

_running: set[asyncio.Task[None]] = set()  # the loop holds only weak references


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task whose exception is raised in a callback at once, and not when it is collected."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_end)
    return task


def _end(task: asyncio.Task[None]) -> None:
    _running.remove(task)
    if not task.cancelled():
        task.result()


async def cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


@contextmanager
def callback_errors_to(report: Callable[[BaseException], None]) -> Iterator[None]:
    """A connection's error is only logged: it ends that connection, and a stranger can cause it."""

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context:
            report(context["exception"])
        else:
            loop.default_exception_handler(context)

    loop = asyncio.get_running_loop()
    before = loop.get_exception_handler()
    loop.set_exception_handler(handle)
    try:
        yield
    finally:
        loop.set_exception_handler(before)
