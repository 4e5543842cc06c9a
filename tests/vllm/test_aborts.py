"""An answer that a pause cuts short never passes for a whole one, on any route."""

import pytest

from kvrelay.testing import wait_until
from tests.vllm.servers import fresh_prompt, pair

pytestmark = pytest.mark.usefixtures("shared_card")
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
TOKENS = 600


@pytest.fixture(scope="module")
def cluster():
    with pair(max_retries=0, served_model_name="base") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def wordy(cluster):
    """A text with a long answer, since /v1/messages has no `ignore_eos`."""
    texts = (fresh_text() for _ in range(50))
    return next(t for t in texts if tokens_of(send(cluster, MESSAGES, False, t).reply()) == TOKENS)


def fresh_text():
    return bytes(fresh_prompt(100)).decode()


def send(cluster, path, stream, text):
    body = {"model": "base", "temperature": 0, "ignore_eos": True, "stream": stream}
    if path == RESPONSES:
        body |= {"input": text, "max_output_tokens": TOKENS}
    elif path == COMPLETIONS:
        body |= {"prompt": text, "max_tokens": TOKENS}
    else:
        body |= {"messages": [{"role": "user", "content": text}], "max_tokens": TOKENS}
    if stream and path in (COMPLETIONS, CHAT):
        body |= {"stream_options": {"include_usage": True}}
    return cluster.coordinator.call("POST", path, body)


def pause(gen, mode="abort"):
    gen.post(f"/pause?mode={mode}").ok()
    gen.post("/resume").ok()


def tokens_of(reply):
    parts = [part for part in (reply.ok().body, *reply.events) if isinstance(part, dict)]
    [usage] = filter(None, (part.get("response", part).get("usage") for part in parts))
    return usage.get("completion_tokens", usage.get("output_tokens"))


def wait_for_output(cluster):
    wait_until(lambda: cluster.gen[0].stats()["blocks"]["active"] > 5, "some of the answer")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, MESSAGES, RESPONSES])
def test_a_request_that_has_no_token_yet_is_tried_again(cluster, path, stream):
    cluster.clear_faults()
    cluster.inject("ctx.send", "delay", ms=1500, count=1)
    call = send(cluster, path, stream, fresh_text())
    wait_until(lambda: cluster.fired("ctx.send"), "the decoder to ask for the prompt")

    pause(cluster.gen[0])

    reply = call.reply()
    assert reply.attempts == 2
    assert tokens_of(reply) >= (1 if path == MESSAGES else TOKENS)


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_a_whole_reply_that_was_begun_is_tried_again(cluster, wordy, path):
    call = send(cluster, path, False, wordy)
    wait_for_output(cluster)

    pause(cluster.gen[0])

    reply = call.reply()
    assert (tokens_of(reply), reply.attempts) == (TOKENS, 2)


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_a_stream_of_named_events_that_was_begun_goes_on(cluster, wordy, path):
    call = send(cluster, path, True, wordy)
    next(call.events())

    pause(cluster.gen[0])

    assert tokens_of(call.reply()) == TOKENS
    assert cluster.coordinator.get("/perf_metrics").body[-1]["attempts"] == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_a_pause_waits_for_is_left_alone(cluster, stream):
    call = send(cluster, RESPONSES, stream, fresh_text())
    wait_for_output(cluster)

    pause(cluster.gen[0], "wait")

    reply = call.reply()
    assert (tokens_of(reply), reply.attempts) == (TOKENS, 1)
    assert (reply.body or reply.events[-1]["response"])["kv_transfer_params"] is None
