"""The two legs as SGLang takes them: one body with a room, and both at once."""

import msgspec
from msgspec.structs import replace

from kvrelay.coordinator.dialects.openai.failures import diagnose, error_of
from kvrelay.coordinator.dialects.openai.replies import read_object, summarise
from kvrelay.coordinator.dialects.openai.split import ChoiceStream, join, own_fields, split_all
from kvrelay.coordinator.dialects.openai.stream import ChunkStream
from kvrelay.coordinator.dialects.sglang import requests
from kvrelay.coordinator.dialects.sglang.generate import GenerateStream, read_generated
from kvrelay.coordinator.dialects.sglang.requests import GENERATE
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.dialect import Dialect, Prefilled, PrefillLeg, RoutedByLoad
from kvrelay.coordinator.proxy.reply import Aborted, WorkerReply
from kvrelay.coordinator.proxy.request import CHAT, COMPLETIONS, ClientRequest
from kvrelay.coordinator.proxy.stream import Answer, ResumableStream
from kvrelay.core.config import ClusterConfig
from kvrelay.core.errors import KVRelayError, Unavailable
from kvrelay.core.relayed import LegReport
from kvrelay.core.rooms import RoomParams
from kvrelay.core.ticket import Ticket
from kvrelay.http.token_ids import read_ids

_FOR_EACH_PROMPT = "rid", "lora_path", "cache_salt", "extra_key"


class SglangDialect(Dialect):
    paths = COMPLETIONS, CHAT, GENERATE
    queries = ("POST", "/tokenize"), ("POST", "/detokenize")
    names_models = shows_progress = False
    gains_from_overlap = True
    salt_field = "cache_salt"
    pull_delay = 0  # its servers lend no prefixes

    check = staticmethod(requests.check)
    join = staticmethod(join)
    confine = staticmethod(requests.confine)
    error_of = staticmethod(error_of)
    diagnose = staticmethod(diagnose)

    def __init__(self, config: ClusterConfig) -> None:
        super().__init__(config)
        self.style = "generation_first"  # ctx replies only when the transfer has ended

    def split(self, request: ClientRequest) -> tuple[list[ClientRequest], int]:
        """A room is for one sequence."""
        if request.path == GENERATE:
            return [request], 1
        return split_all(request, _FOR_EACH_PROMPT, self.config.max_body_bytes)

    async def tokenize(self, request: ClientRequest, worker: Member) -> ClientRequest:
        """Without a salt, which SGLang 0.5's events leave out."""
        fields, client = request.fields, worker.client
        prompt = fields.get("input_ids") or fields.get("prompt") or fields.get("text")
        if not (tokens := prompt and await read_ids(prompt)):
            body = msgspec.json.encode({"prompt": prompt} if prompt else fields)
            with await client.request("POST", "/tokenize", self.query_patience, body) as response:
                if response.status >= 500:  # left unread, since SGLang then drops the connection
                    raise RoutedByLoad(f"{client.name} fails on /tokenize: see its log")
                tokens = read_object(await response.read_all()).get("tokens")
        return replace(request, tokens=tokens or ())

    def prefill_body(self, leg: PrefillLeg) -> bytes:
        """Ctx samples the first token, so it needs all of the request."""
        room = RoomParams(leg.transfer_id, leg.request.id).fields()
        unseen = {"stream": False, "stream_options": None, "rid": leg.transfer_id}
        return leg.request.body(**own_fields(leg.request) | room | unseen)

    async def early_ticket(self, leg: PrefillLeg) -> Prefilled:
        return Prefilled(leg.request, await leg.ctx.early_params(leg.transfer_id, self.patience))

    def read_ticket(self, leg: PrefillLeg, body: bytes) -> Prefilled:
        """The reply has none. If it comes before the ticket does, the prefill was aborted."""
        if not (usage := summarise(body).counted()):
            return Prefilled(leg.request, {})
        return Prefilled(leg.request, {}, None, usage.prompt_tokens, usage.cached_tokens)

    def gen_judges(self, request: ClientRequest) -> bool:
        return False

    def decode_body(
        self, request: ClientRequest, gen: Member, params: dict[str, object] | None
    ) -> bytes:
        if params is None:
            raise Unavailable(f"no live ctx has the weights of {gen.client.name}")
        if not params:
            raise KVRelayError("ctx gave the request up before its prefill")
        ticket = msgspec.convert(params, Ticket)
        room = RoomParams(ticket.transfer_id, request.id, ticket).fields()
        return request.body(**own_fields(request) | room)

    def read_whole(self, request: ClientRequest, reply: WorkerReply, gen: Member) -> LegReport:
        if request.path == GENERATE:
            return read_generated(read_object(reply.body), gen.client.name, reply)
        if (summary := summarise(reply.body)).is_aborted:
            raise Aborted(gen.client.name, reply)
        return LegReport(summary.counted(), reply_id=summary.id)

    def stream(self, request: ClientRequest, answer: Answer) -> ResumableStream:
        if request.path == GENERATE:
            return GenerateStream(request, answer)
        return (ChoiceStream if request.choices > 1 else ChunkStream)(request, answer)
