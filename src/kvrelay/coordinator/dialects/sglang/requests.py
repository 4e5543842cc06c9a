"""What a hand-off between SGLang servers cannot serve."""

import msgspec
from aiohttp import web
from msgspec import Raw
from msgspec.structs import replace

from kvrelay.coordinator.proxy.request import HANDOFF_FIELDS, ClientRequest, not_for_clients
from kvrelay.coordinator.tenants.tenant import Tenant
from kvrelay.core.errors import BadRequest

GENERATE = "/generate"

_LEG_FIELDS = HANDOFF_FIELDS | {
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"),
    *("disagg_prefill_dp_rank", "decode_tp_size"),
}
_LEG_HEADERS = "x-override-bootstrap-", "x-override-disagg-"
# Only the prefill server would have these, or their part for the prompt and the first token.
_STAY_ON_CTX = (
    *("return_hidden_states", "return_routed_experts", "return_indexer_topk"),
    *("token_ids_logprob", "session_params"),
)
_MOST_LOGPROBS = 128  # that SGLang hands off with the first token. More would end a 0.5 server
_SHARED_NAMES = "rid", "session_id", "mm_hashes", "mm_content_hashes"


def check(request: ClientRequest, http: web.Request) -> ClientRequest:
    request.refuse(_LEG_FIELDS)
    for header in http.headers:
        if header.lower().startswith(_LEG_HEADERS):
            raise not_for_clients(header)
    lost = [name for name in _STAY_ON_CTX if request.get(name)]
    if request.get("echo") and request.get("logprobs") and request.has("prompt"):
        lost.append("echo with logprobs")
    if request.get("return_logprob") and request.get("logprob_start_len") not in (None, -1):
        lost.append("logprob_start_len")
    for name in "logprobs", "top_logprobs", "top_logprobs_num":
        if (request.get(name, float) or 0) > _MOST_LOGPROBS:
            lost.append(f"{name} above {_MOST_LOGPROBS}")
    sampling = request.get("sampling_params", dict) or {}
    is_batch = request.get("text", list[Raw]) or request.get("input_ids", list[list[Raw]])
    if request.path == GENERATE and (is_batch or sampling.get("n") not in (None, 1)):
        lost.append(f"several prompts or choices on {GENERATE}")
    if lost:
        raise BadRequest(f"a hand-off between SGLang servers cannot serve {lost[0]}")
    return request


def confine(request: ClientRequest, tenant: Tenant) -> ClientRequest:
    """In SGLang 0.5, /generate takes its salt from `extra_key` alone."""
    if given := [name for name in _SHARED_NAMES if request.has(name)]:
        raise BadRequest(f"{given[0]} would be shared with other tenants")
    key = f"{request.get('cache_salt')}{request.get('extra_key') or ''}"
    return replace(request, fields=request.fields | {"extra_key": Raw(msgspec.json.encode(key))})
