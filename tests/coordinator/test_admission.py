import asyncio
import socket

from kvrelay.http import admission, streams
from tests.coordinator.stage import hang, until

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


async def test_ten_times_the_limit_is_refused_and_the_rest_served(stage):
    await stage.start(max_concurrent_requests=20)
    go_on = asyncio.Event()
    stage.gen[0].script[0] = lambda job: go_on.wait()
    flood = [asyncio.create_task(stage.complete()) for _ in range(200)]
    await until(lambda: sum(task.done() for task in flood) == 180)
    go_on.set()
    answers = await asyncio.gather(*flood)
    assert sorted(answer.status for answer in answers) == [200] * 20 + [429] * 180
    assert {a.headers["Retry-After"] for a in answers if a.status == 429} == {"1"}
    assert len(stage.ctx[0].jobs) == 20
    assert (await stage.complete(n=20)).status == 200
    assert "max_concurrent_requests" in (await stage.complete(n=21)).error["message"]


async def test_bodies_count_for_what_has_arrived(stage, monkeypatch):
    monkeypatch.setattr(admission, "MAX_OPEN_BYTES", 0)  # which leaves max_body_bytes
    await stage.start(max_body_bytes=10_000)
    stage.gen[0].script[1] = hang
    with socket.create_connection(("127.0.0.1", stage.port)) as only_promised:
        only_promised.sendall(HEAD % 10_000)
        async with stage.send("x" * 90, stream=True, padding=" " * 6000) as first:
            second = await stage.complete(max_tokens=1, padding=" " * 6000)
            small = await stage.complete(max_tokens=1)
    assert (first.status, second.status, small.status) == (200, 429, 200)


async def test_a_body_counts_once_for_each_leg_that_will_copy_it(stage, monkeypatch):
    monkeypatch.setattr(admission, "MAX_OPEN_BYTES", 0)
    await stage.start(max_body_bytes=10_000)
    assert (await stage.complete(user="x" * 3000, n=3)).status == 200
    assert (await stage.complete(user="x" * 3000, n=4)).status == 429
    assert (await stage.complete(["x" * 2000] * 4)).status == 200
    assert (await stage.complete(["x"] * 4, user="x" * 3000)).status == 429


async def test_a_reader_that_stops_holds_up_its_gen_and_is_then_dropped(stage, monkeypatch):
    monkeypatch.setattr(streams, "STALLED_READER_SECONDS", 0.5)
    await stage.start()
    [gen] = stage.gen
    gen.padding = "x" * 50_000
    body = b'{"prompt": [1], "max_tokens": 20000, "stream": true}'  # a gigabyte
    with socket.create_connection(("127.0.0.1", stage.port)) as never_read:
        never_read.sendall(HEAD % len(body) + body)
        await until(lambda: gen.cancelled)
    assert gen.emitted * len(gen.padding) < 64 << 20  # the kernel's buffers, and little more


async def test_a_stream_to_http_1_0_ends_by_closing_though_a_whole_reply_does_not(stage):
    await stage.start()
    reader, writer = await asyncio.open_connection("127.0.0.1", stage.port)
    head = HEAD.replace(b"1.1\r\n", b"1.0\r\nConnection: keep-alive\r\n")
    for body in b'{"prompt": [1]}', b'{"prompt": [1], "stream": true}':
        writer.write(head % len(body) + body)
    async with asyncio.timeout(30):
        replies = await reader.read()
    writer.close()
    assert (replies.count(b" 200 OK"), replies.endswith(b"data: [DONE]\n\n")) == (2, True)
