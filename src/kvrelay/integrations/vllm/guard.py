"""A `--middleware` that closes a vLLM server. Its own key guards only some of its routes."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from kvrelay.core.config import cluster_secret
from kvrelay.core.ticket import signatures_match

Message = Mapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Any, Send], Awaitable[None]]

_REFUSAL = b'{"error": "this route needs KVRELAY_CLUSTER_SECRET as a bearer token"}'


class RequireSecret:
    """Of every request but those for /health."""

    def __init__(self, app: App) -> None:
        self._app, self._secret = app, cluster_secret()

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._admits(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": _REFUSAL})

    def _admits(self, scope: Message) -> bool:
        given = dict(scope["headers"]).get(b"authorization", b"").decode(errors="replace")
        scheme, _, token = given.partition(" ")
        return not self._secret or (
            scheme.lower() == "bearer" and signatures_match(token, self._secret)
        )
