"""Every failure that a user can meet, with the HTTP status and code that it is reported by."""

from typing import ClassVar


class KVRelayError(Exception):
    """A failure whose message is meant for the user, and needs no traceback."""

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal_error"


class ConfigError(KVRelayError):
    """A process cannot start as configured."""

    code = "invalid_config"


class BadRequest(KVRelayError):
    status = 400
    code = "invalid_request"


class Unauthorized(KVRelayError):
    status = 401
    code = "invalid_api_key"


class NotFound(KVRelayError):
    status = 404
    code = "not_found"


class TooLarge(KVRelayError):
    status = 413
    code = "request_too_large"


class Overloaded(KVRelayError):
    """A queue is full, or a request waited in it for too long."""

    status = 429
    code = "overloaded"


class Unavailable(KVRelayError):
    status = 503
    code = "unavailable"


class InjectedFault(KVRelayError):
    code = "injected_fault"


class TransferError(KVRelayError):
    """A hand-off ended without a commit."""

    status = 502
    code = "kv_transfer_failed"


class TransferTimeout(TransferError):
    """The other side was silent for `kv_transfer_timeout_ms`."""

    status = 504
    code = "kv_transfer_timeout"


class TransferCancelled(TransferError):
    """One side released the hand-off."""
