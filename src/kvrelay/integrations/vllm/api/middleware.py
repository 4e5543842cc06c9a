"""Joins the API server at its first request, and puts each stream's bookmarks among its events."""

from typing import Any

from kvrelay.core.relayed import BOOKMARKS_HEADER
from kvrelay.integrations.vllm.api import bookmarks, detokenizer, turns
from kvrelay.integrations.vllm.guard import App, Message, Send


class Middleware:
    def __init__(self, app: App) -> None:
        self._app, self._has_joined = app, False

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if not self._has_joined:  # a version of vLLM that lacks these names is never healthy
            _join(scope["app"])
            self._has_joined = True
        if BOOKMARKS_HEADER not in dict(scope["headers"]):
            bookmarks.unsent.set(None)
            await self._app(scope, receive, send)
            return
        bookmarks.unsent.set(unsent := bytearray())

        async def send_with_bookmarks(message: Message) -> None:
            if unsent and (body := message.get("body")):
                message = {**message, "body": b":%b\n%b" % (bytes(unsent), body)}
                unsent.clear()
            await send(message)

        await self._app(scope, receive, send_with_bookmarks)


def _join(app: Any) -> None:
    from fastapi import HTTPException

    async def reset_prefix_cache() -> None:
        """vLLM has such a route only in its mode for developers. Its key guards /v1."""
        if not await engine.reset_prefix_cache(reset_connector=True):
            raise HTTPException(409, "requests or transfers still hold blocks: drain it first")

    engine = app.state.engine_client
    turns.remember_tokens(engine.renderer)
    bookmarks.mark_outputs(engine)
    detokenizer.shorten_context(engine.output_processor)
    app.post("/v1/reset_prefix_cache")(reset_prefix_cache)
