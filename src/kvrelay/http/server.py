"""The HTTP server of every process: keys, request ids, errors, and the routes that all have."""

import asyncio
import hmac
import logging
import random
import signal
import socket
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from itertools import filterfalse
from typing import Any, Literal

import msgspec
from aiohttp import HttpVersion11, web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from kvrelay.core.config import ProcessConfig, api_key, cluster_secret
from kvrelay.core.errors import BadRequest, KVRelayError, NotFound, TooLarge, Unauthorized
from kvrelay.core.faults import FaultRule, Faults
from kvrelay.core.network import bearer
from kvrelay.http.errors import error_response
from kvrelay.http.logs import current_request_id, current_tenant
from kvrelay.http.site import KeepAlives, Site

log = logging.getLogger(__name__)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Access = Literal["open", "client", "operator", "cluster"]

API_ROUTES = "/v1/", "/inference/"  # how they begin
MAX_REQUEST_ID = 256
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BODY_SECONDS = 60


class HttpServer:
    """Routes are added before `start`. Handlers raise KVRelayError, and are cancelled when their
    client leaves."""

    def __init__(self, config: ProcessConfig) -> None:
        self.config = config
        self.faults = Faults.configured(config.enable_fault_injection)
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="kvrelay", registry=self.registry)
        # Told of each error that the handler of an API route raises, and of each missing key there.
        self.on_api_error: Callable[[KVRelayError], None] = lambda error: None
        # Given the path and the handler of each POST route of the API, as the route is added.
        self.wrap_api: Callable[[str, Handler], Handler] = lambda path, handler: handler
        # With tenants, whose key is whose. It is set before any route that it is to guard.
        self.tenant_of: Callable[[bytes], str | None] | None = None
        self._keep_alives = KeepAlives()
        self._app = web.Application()
        self._runner = web.AppRunner(
            self._app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5
        )
        self.route("GET", "/live", _live, "open")

    def route(self, method: str, path: str, handler: Handler, access: Access = "cluster") -> None:
        if method == "POST" and path.startswith(API_ROUTES):
            handler = self.wrap_api(path, handler)
        guarded = _guarded(handler, self._key_check(access), self._answer_error, self._keep_alives)
        self._app.router.add_route(method, path, guarded)
        if (method, access) == ("GET", "open"):  # some load balancers probe with HEAD
            self.route("HEAD", path, handler, access)

    def route_admin(self) -> None:
        """Serve this process's own `/metrics` and `/faults`."""
        self.route("GET", "/metrics", self.metrics)
        for method in "GET", "POST", "DELETE":
            self.route(method, "/faults", self.fault_rules)

    def _key_check(self, access: Access) -> Callable[[web.Request], None] | None:
        """What refuses a request that lacks the route's key, if it needs one."""
        secret, tenant_of = cluster_secret(), self.tenant_of
        needed = secret if access == "cluster" else api_key()
        name = "KVRELAY_CLUSTER_SECRET" if access == "cluster" else "KVRELAY_API_KEY"
        accepted = [token.encode() for token in (needed, secret) if token]

        def check_key(http: web.Request) -> None:
            given = _key_of(http)
            if not any(hmac.compare_digest(given, key) for key in accepted):
                raise Unauthorized(f"this route needs {name} as a bearer token")

        def find_tenant(http: web.Request) -> None:
            assert tenant_of
            current_tenant.set(tenant := tenant_of(_key_of(http)))
            if not tenant:
                raise Unauthorized("this route needs a tenant's API key as a bearer token")

        if access == "open" or not (needed or tenant_of):  # with tenants, no missing key opens one
            return None
        return find_tenant if tenant_of and access == "client" else check_key

    def _answer_error(self, http: web.Request, error: Exception) -> web.Response:
        failure = reportable(error)
        if http.path.startswith(API_ROUTES):
            self.on_api_error(failure)
        return failure_response(failure)

    async def start(self, *listeners: socket.socket) -> None:
        known = {route.resource.canonical for route in self._app.router.routes() if route.resource}

        async def unknown(http: web.Request) -> web.Response:
            if http.path in known:
                return error_response(f"{http.method} is not allowed here", 405, BadRequest.code)
            raise NotFound(f"no route for {http.method} {http.rel_url.raw_path[:200]}")

        self.route("*", "/{path:(?s:.*)}", unknown, "open")
        await self._runner.setup()
        for listener in listeners:
            await Site(self._runner, listener, self._keep_alives, self.config).start()

    async def stop(self) -> None:
        """Close the port, and cancel the handlers that still run."""
        await self._runner.cleanup()

    async def read_json(self, http: web.Request, kind: Any, what: str) -> Any:
        body = await read_body(http, self.config.max_body_bytes)
        try:
            return msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BadRequest(f"invalid {what}: {error}") from None

    async def metrics(self, http: web.Request) -> web.Response:
        body = generate_latest(self.registry)
        return web.Response(body=body, headers={"Content-Type": METRICS_TYPE})

    async def fault_rules(self, http: web.Request) -> web.Response:
        if not self.config.enable_fault_injection:
            raise NotFound("fault injection is off: set enable_fault_injection")
        if http.method == "POST":
            added = await self.read_json(http, FaultRule | list[FaultRule], "fault rule")
            added = added if isinstance(added, list) else [added]
            self.faults.add(*added)
            return json_response({"rules": added})
        wanted = http.query.get("request_id")

        def is_selected(rule: FaultRule) -> bool:
            return wanted is None or (
                rule.request_id is not None and str(rule.request_id) == wanted
            )

        selected = list(filter(is_selected, self.faults.rules))
        if http.method == "DELETE":
            self.faults.rules[:] = filterfalse(is_selected, self.faults.rules)
        return json_response({"rules": selected})


def json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


async def read_body(
    http: web.Request, limit: int, admit: Callable[[int], None] = lambda size: None
) -> bytes:
    """`admit` hears of each piece before it is kept, and may refuse it."""
    if (http.content_length or 0) > limit:
        raise _too_large(limit)
    content, body = http.content, bytearray()

    def keep(piece: bytes) -> None:
        if len(body) + len(piece) > limit:
            raise _too_large(limit)
        admit(len(piece))
        body.extend(piece)

    try:
        keep(content.read_nowait())
        if not content.at_eof():  # most bodies are here already, and need no timer
            async with asyncio.timeout(_BODY_SECONDS):
                async for piece in content.iter_any():
                    keep(piece)
    except TimeoutError:
        raise BadRequest(f"the body did not arrive within {_BODY_SECONDS} s") from None
    except web.RequestPayloadError:
        raise BadRequest("the body's encoding is broken") from None
    return bytes(body).removeprefix(BOM_UTF8)


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body is over the limit of {limit} bytes (max_body_bytes)")


def client_has_left(http: web.Request) -> bool:
    return http.transport is None or http.transport.is_closing()


def authorization() -> dict[str, str]:
    """The header by which one process of the cluster is known to another."""
    return bearer(cluster_secret())


def stop_signal() -> asyncio.Event:
    """An event that SIGTERM or SIGINT sets."""
    event = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event


def failure_response(error: Exception) -> web.Response:
    failure = reportable(error)
    return error_response(str(failure), failure.status, failure.code)


def reportable(error: Exception) -> KVRelayError:
    """What a client may be told of an error. A bug's details go to the log alone."""
    if isinstance(error, KVRelayError):
        return error
    log.error("unexpected failure", exc_info=error)
    return KVRelayError(f"internal error ({type(error).__name__}): see the server's log")


async def _live(http: web.Request) -> web.Response:
    return json_response({"status": "live"})


def _guarded(
    handler: Handler,
    check_key: Callable[[web.Request], None] | None,
    answer_error: Callable[[web.Request, Exception], web.Response],
    keep_alives: KeepAlives,
) -> Handler:
    """A closure and not aiohttp's middleware, which costs several times as much."""

    async def guarded(http: web.Request) -> web.StreamResponse:
        keep_alives.begin(http)
        request_id = http.headers.get("X-Request-Id", "")
        usable = len(request_id) <= MAX_REQUEST_ID and request_id.isprintable()
        if not (request_id and usable):
            request_id = random.randbytes(12).hex()
        current_request_id.set(request_id)
        try:
            if check_key:
                check_key(http)
            if not usable:
                raise BadRequest(
                    f"X-Request-Id must be {MAX_REQUEST_ID} printable characters at most"
                )
            response = await handler(http)
        except Exception as error:
            if isinstance(error, ConnectionError) and client_has_left(http):
                raise asyncio.CancelledError from None
            response = answer_error(http, error)
        if not response.prepared:
            response.headers["X-Request-Id"] = request_id
        elif http.version < HttpVersion11:
            response.force_close()  # without chunks nothing else ends a stream, but aiohttp waits
        keep_alives.end(http, response)
        return response

    return guarded


def _key_of(http: web.Request) -> bytes:
    scheme, _, token = http.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        token = http.headers.get("X-Api-Key", "")  # where Anthropic's clients put it
    return token.strip().encode(errors="surrogateescape")
