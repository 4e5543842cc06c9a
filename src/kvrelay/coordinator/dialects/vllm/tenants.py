"""What vLLM shares between requests besides KV, and how it is kept to a tenant."""

import re
from typing import Any
from uuid import uuid4

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from kvrelay.coordinator.dialects.vllm.requests import GENERATE, RESPONSES
from kvrelay.coordinator.proxy.request import UNREADABLE, ClientRequest, Fields
from kvrelay.coordinator.proxy.tenancy import text_field
from kvrelay.coordinator.tenants.tenant import Tenant
from kvrelay.core.errors import BadRequest

PRIORITY_HEADER = "X-Vllm-Priority"  # it beats the field, on the routes that read it
_PRIORITY_LINE = re.compile(rb"^%b: .*\n" % PRIORITY_HEADER.encode(), re.IGNORECASE | re.MULTILINE)
_WITH_PARTS = "messages", "input", "content_parts"
_MAY_HAVE_UUID = re.compile(rb'"uuid"|\\u00[67]')  # a key's letters may be escaped
_PARTS = "content", "output"
_INTERVAL = "stream_interval"


def confine(request: ClientRequest, tenant: Tenant) -> ClientRequest:
    if request.path == GENERATE and request.has("features"):
        raise BadRequest("features names media that all tenants share: send content_parts instead")
    fields, headers = request.fields, _PRIORITY_LINE.sub(b"", request.headers)
    tag, changes = tenant.salt(None)[:16], dict[str, object]()
    # /v1/messages reads only the header, and batches of chats and GENERATE only the field.
    if (priority := request.standing.priority) and fields:
        changes["priority"] = priority
        headers += b"%b: %d\r\n" % (PRIORITY_HEADER.encode(), priority)
    if request.has("stream") and not _asks_for_usage(request):
        changes |= _without_interval(request)
    for name in _WITH_PARTS:
        if _MAY_HAVE_UUID.search(fields.get(name, b"")):
            changes |= _with_own_media(request, name, tag)

    target, stored_id = request.target, request.stored_id
    if request.path == RESPONSES:  # a response is stored under its request's id
        changes["request_id"] = _own_id(text_field(request, "request_id") or uuid4().hex, tag)
        if (previous := text_field(request, "previous_response_id")) is not None:
            changes["previous_response_id"] = stored_id = _own_id(previous, tag)
    elif stored_id:
        action = request.path.removeprefix(f"{RESPONSES}/{stored_id}")
        stored_id = _own_id(stored_id, tag)
        target = f"{RESPONSES}/{stored_id}{action}{''.join(target.partition('?')[1:])}"
    fields = fields | {name: Raw(msgspec.json.encode(value)) for name, value in changes.items()}
    return replace(request, fields=fields, headers=headers, target=target, stored_id=stored_id)


def _own_id(response_id: str, tag: str) -> str:
    """Another tenant's id becomes one that vLLM does not have. No coordinator need remember any."""
    prefix = f"resp_{tag}_"
    return response_id if response_id.startswith(prefix) else prefix + response_id


def _asks_for_usage(request: ClientRequest) -> bool:
    return (request.get("stream_options", dict) or {}).get("include_usage") is True


def _without_interval(request: ClientRequest) -> dict[str, object]:
    """For a stream whose tokens can be counted only by its chunks."""
    if request.path != GENERATE:
        return {_INTERVAL: None} if request.has(_INTERVAL) else {}
    sampling = request.get("sampling_params", Fields) or {}
    return {"sampling_params": sampling | {_INTERVAL: None}} if _INTERVAL in sampling else {}


def _with_own_media(request: ClientRequest, name: str, tag: str) -> dict[str, object]:
    """vLLM caches an image under the `uuid` that a client gives it, whatever the salt."""

    def rename(node: Any) -> bool:
        if isinstance(node, list):
            return any([rename(item) for item in node])  # noqa: C419 (it visits them all)
        if not isinstance(node, dict):
            return False
        if has_uuid := node.get("uuid") is not None and "role" not in node:
            node["uuid"] = f"{tag}-{node['uuid']}"
        return rename([node.get(key) for key in _PARTS]) or has_uuid

    try:
        value = msgspec.json.decode(request.fields[name])
        return {name: value} if rename(value) else {}
    except UNREADABLE as error:
        raise BadRequest(f"{name} cannot be read: {error}") from None
