"""Joins the API server at its first request, and puts each stream's bookmarks among its events."""

from typing import Any

from kvrelay.integrations.vllm.api import bookmarks, turns
from kvrelay.integrations.vllm.guard import App, Message, Send


class Middleware:
    def __init__(self, app: App) -> None:
        self._app, self._has_joined = app, False

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if not self._has_joined:  # a version of vLLM that lacks these names is never healthy
            engine = scope["app"].state.engine_client
            turns.remember_tokens(engine.renderer)
            bookmarks.mark_outputs(engine)
            self._has_joined = True
        bookmarks.unsent.set(unsent := bytearray())

        async def send_with_bookmarks(message: Message) -> None:
            if unsent and (body := message.get("body")):
                message = {**message, "body": b":%b\n%b" % (bytes(unsent), body)}
                unsent.clear()
            await send(message)

        await self._app(scope, receive, send_with_bookmarks)
