"""Errors on the wire, in both directions."""

from aiohttp import web
from msgspec import Struct, json

from kvrelay.core import errors
from kvrelay.core.errors import KVRelayError

_RETRY_AFTER_SECONDS = "1"
_KINDS = [
    errors.BadRequest,
    errors.Unauthorized,
    errors.NotFound,
    errors.TooLarge,
    errors.Overloaded,
    errors.Unavailable,
    errors.TransferError,
    errors.TransferTimeout,
    errors.InjectedFault,
]
_BY_CODE: dict[object, type[KVRelayError]] = {kind.code: kind for kind in _KINDS}
_BY_STATUS: dict[int, type[KVRelayError]] = {k.status: k for k in _KINDS if k.status < 500}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ErrorDetail(Struct):
    message: str
    type: str = ""
    code: str | int | None = None

    def as_error(self, status: int) -> KVRelayError:
        """What a worker's error stands for. Inside a stream, only its code can tell."""
        kind = _BY_CODE.get(self.code) or _BY_STATUS.get(status, KVRelayError)
        return kind(self.message)


def error_body(message: str, status: int, code: str) -> bytes:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return json.encode({"error": ErrorDetail(message, kind, code)})


def error_event(error: KVRelayError) -> bytes:
    """The last event of a stream that has failed."""
    return b"data: %b\n\n" % error_body(str(error), error.status, error.code)


def named_error_event(error: KVRelayError, number: int) -> bytes:
    """Anthropic's clients read its `error`, and those of the Responses API read the rest."""
    event = json.decode(error_body(str(error), error.status, error.code))
    event |= {"type": "error", "code": error.code, "message": str(error), "param": None}
    return b"event: error\ndata: %b\n\n" % json.encode(event | {"sequence_number": number})


def error_response(message: str, status: int, code: str) -> web.Response:
    body = error_body(message, status, code)
    response = web.Response(body=body, status=status, content_type="application/json")
    if status in (429, 503):
        response.headers["Retry-After"] = _RETRY_AFTER_SECONDS
        response.force_close()  # a crowd that is turned away must not keep our descriptors
    elif status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
