"""Work that no request awaits, whose exceptions must not pass unnoticed."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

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


async def together(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results, in order. The first to fail cancels the others, and its error is raised."""
    tasks = []
    try:
        async with asyncio.TaskGroup() as group:
            for work in works:
                tasks.append(group.create_task(work))
                await asyncio.sleep(0)  # starting one may take time in step with its prompt
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def first_of(*works: Awaitable[T]) -> T:
    """The outcome of whichever ends first, or in a tie is listed first. The rest are cancelled."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log the second of two errors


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
