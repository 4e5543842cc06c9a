"""The API server's bookmarks and the coordinator's reading of them, around a stand-in route."""

import itertools
import json
import random
from dataclasses import dataclass
from types import SimpleNamespace

import msgspec
import pytest

from kvrelay.coordinator.dialects.vllm.bookmarks import Bookmarks
from kvrelay.core.errors import TransferError
from kvrelay.integrations.vllm.api import bookmarks

LENGTH = 12
_ids = itertools.count()


@dataclass
class Completion:
    token_ids: list
    text: str
    finish_reason: str | None
    stop_reason: None = None
    logprobs: None = None


class Output:
    def __init__(self, tokens, is_last, prompt, cached):
        text = "".join(chr(97 + token) * (token % 3) for token in tokens)
        self.outputs = [Completion(tokens, text, "length" if is_last else None)]
        self.finished, self.prompt_token_ids = is_last, prompt
        self.num_cached_tokens, self.num_cache_creation_tokens = cached, 0

    def add(self, later, aggregate):
        [ours], [theirs] = self.outputs, later.outputs
        ours.token_ids, ours.text = ours.token_ids + theirs.token_ids, ours.text + theirs.text
        ours.finish_reason, self.finished = theirs.finish_reason, later.finished


def make_engine(rng, takes_tokens=True, prompt=(1, 2)):
    """It samples, and puts any number of tokens in an output."""

    async def generate(_, sampling):
        given = sampling.extra_args["kv_transfer_params"].get("output_token_ids", []) * takes_tokens
        tokens, cached = given + rng.choices(range(26), k=LENGTH - len(given)), rng.randrange(99)
        start, stop = 0, len(given) + rng.randrange(not given, 3)
        while start < LENGTH:
            yield Output(tokens[start:stop], stop >= LENGTH, prompt, cached)
            start, stop = stop, stop + rng.randrange(1, 4)

    bookmarks.mark_outputs(engine := SimpleNamespace(generate=generate))
    return engine


async def route(engine, earlier):
    """Like vLLM's, it draws an id, and writes no event, one or two for an output."""
    bookmarks.unsent.set(unsent := bytearray())
    sampling = SimpleNamespace(extra_args={"kv_transfer_params": {"bookmarks": earlier}})
    sampling.output_kind = SimpleNamespace(name="DELTA")
    id, numbers = f"id-{next(_ids)}", itertools.count()
    async for output in engine.generate(None, sampling):
        [new] = output.outputs
        end = [{"cached": output.num_cached_tokens}] * output.finished
        for fields in [{"text": new.text}] * bool(new.text) + end:
            event = b"data: " + msgspec.json.encode({"id": id, "number": next(numbers)} | fields)
            yield b":%b\n%b" % (bytes(unsent), event) if unsent else event
            unsent.clear()


async def attempt(engine, before, cut_after=None):
    marks, sent = Bookmarks(before), []
    earlier = json.loads(before._encoded) if before else []
    events = [event async for event in route(engine, earlier)]
    for event in events[:cut_after]:
        sent += marks.passed_on(marks.taken_from(event), may_have_new_ids=False)
    return marks, [json.loads(event[6:]) for event in sent]


@pytest.mark.parametrize("seed", range(40))
async def test_a_stream_that_is_cut_again_and_again_is_one_answer(seed):
    rng, marks, events = random.Random(seed), None, []
    for cut_after in rng.randint(1, 4), rng.randint(0, 6), rng.randint(0, 9), None:
        marks, sent = await attempt(make_engine(rng), marks, cut_after)
        events += sent

    assert len(marks.tokens) == LENGTH
    text = "".join(event.get("text", "") for event in events)
    assert text == Output(marks.tokens, True, (), 0).outputs[0].text
    assert [event["number"] for event in events] == list(range(len(events)))
    assert len({event["id"] for event in events}) == 1
    assert [event["cached"] for event in events if "cached" in event] == [
        json.loads(marks._encoded)[0][2][1]
    ]


async def test_an_engine_that_starts_again_must_repeat_itself():
    marks, _ = await attempt(make_engine(random.Random(1)), None, cut_after=3)
    with pytest.raises(TransferError, match="text differs"):
        await attempt(make_engine(random.Random(2), takes_tokens=False), marks)

    marks, _ = await attempt(make_engine(random.Random(1), takes_tokens=False), marks)
    assert len(marks.tokens) == LENGTH


async def test_no_answer_goes_on_after_another_prompt():
    marks, _ = await attempt(make_engine(random.Random(1)), None, cut_after=3)
    with pytest.raises(TransferError, match="another prompt"):
        await attempt(make_engine(random.Random(1), prompt=(1, 3)), marks)
