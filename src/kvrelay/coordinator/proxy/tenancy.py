"""Gives a request its standing in the queue, and keeps a tenant's request to what is its own."""

import msgspec
from aiohttp import web
from msgspec import Raw
from msgspec.structs import replace

from kvrelay.coordinator.proxy.dialect import Dialect
from kvrelay.coordinator.proxy.request import UNREADABLE, ClientRequest
from kvrelay.coordinator.tenants.tenant import Standing, Tenant
from kvrelay.core.config.tenants import Priority
from kvrelay.core.errors import BadRequest

_decode_priority = msgspec.json.Decoder(Priority | None, strict=False).decode  # "5" too, as vLLM


def with_priority(request: ClientRequest, http: web.Request, dialect: Dialect) -> ClientRequest:
    """Without tenants. Its fields stay, so a priority that is no number is a worker's to judge."""
    try:
        priority = _asked_priority(request, http, dialect)
    except BadRequest:
        return request
    return replace(request, standing=Standing(None, priority)) if priority else request


def for_tenant(
    request: ClientRequest, http: web.Request, dialect: Dialect, tenant: Tenant
) -> ClientRequest:
    asked, fields = _asked_priority(request, http, dialect), dict(request.fields)
    priority = tenant.priority if asked is None else max(asked, tenant.priority)
    fields.pop("priority", None)  # or the engine would honour one that is past the tenant's bound
    if request.path in dialect.paths:
        assert dialect.salt_field
        salt = tenant.salt(text_field(request, dialect.salt_field))
        fields[dialect.salt_field] = Raw(msgspec.json.encode(salt))
    stored_id = http.match_info.get("id", request.stored_id)
    standing = Standing(tenant, priority)
    return dialect.confine(
        replace(request, fields=fields, standing=standing, stored_id=stored_id), tenant
    )


def text_field(request: ClientRequest, name: str) -> str | None:
    """For a field that is to be rewritten, and that a worker therefore cannot judge."""
    text: str | None = request.get(name, str)
    if text is None and request.has(name):
        raise BadRequest(f"{name} must be a string")
    return text


def _asked_priority(request: ClientRequest, http: web.Request, dialect: Dialect) -> int | None:
    header = http.headers.get(dialect.priority_header, "").encode(errors="replace")
    try:
        priority: int | None = _decode_priority(header or request.fields.get("priority", b"null"))
    except UNREADABLE:
        name = dialect.priority_header if header else "priority"
        raise BadRequest(f"{name} must be an integer of 64 bits at most") from None
    return priority
