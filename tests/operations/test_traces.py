"""A call is one trace across its gateways and workers, with the time of each stage of a turn."""

import asyncio
import json
from collections import defaultdict

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from broker.schema.keys import process_name
from stayline_cli.listening import listening
from tests.support.command import stayline
from tests.support.openai_server import openai_server
from tests.support.sound import sentence
from tests.support.waiting import until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
async def collector():
    async def receive(request):
        for batch in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            names = {a.key: a.value.string_value for a in batch.resource.attributes}
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                spans[span.name].append((names["service.instance.id"], span))
        return web.Response()

    spans, app = defaultdict(list), web.Application()
    app.router.add_post("/v1/traces", receive)
    async with listening(app, "127.0.0.1", 0, "") as address:
        yield f"http://{address}", spans


async def test_a_call_is_one_trace_and_has_words_only_if_a_worker_is_told_to(
    stack, site, collector
):
    stack.environment["STAYLINE_OTLP_ENDPOINT"], spans = collector
    async with openai_server() as server:
        flags = [
            f"-o{s}{n}={v}"
            for s in ("stt", "chat", "tts")
            for n, v in (("", "a"), ("_url", server.url))
        ]
        gateway, _ = await asyncio.gather(stack.gateway(), stack.worker("voice", *flags))
        wire = await site.ga(
            gateway.url, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"}, model="voice"
        )
        await wire.stream(sentence())
        await wire.until("response.done")
        await asyncio.gather(
            until(lambda: spans["first audio"]), stack.worker("voice", "--trace-words", *flags)
        )
        await stack.nodes[
            process_name((await site.store.lease(wire.session_id)).worker)
        ].process.kill()
        await wire.say("Typed words")
        await wire.until("response.done")
        await wire.socket.close()
        await until(lambda: spans["socket"] and spans["claim"] and len(spans["response"]) == 2)
    assert {span.trace_id.hex() for found in spans.values() for _, span in found} == {TRACE}
    ((_, opened),), ((first, plain), (second, wordy)) = spans["open"], spans["response"]
    assert (opened.parent_span_id.hex(), plain.parent_span_id) == (PARENT, opened.span_id)
    assert (first, second) == ("worker-1", "worker-2")
    stages = [
        spans[name][0][1] for name in ("end of turn", "transcript", "first token", "first audio")
    ]
    assert {stage.parent_span_id for stage in stages} == {plain.span_id}
    assert [s.start_time_unix_nano for s in stages[1:]] == [
        s.end_time_unix_nano for s in stages[:-1]
    ]
    assert ("What time" in str(plain), "Fine" in str(plain), "Typed words" in str(wordy)) == (
        False,
        False,
        True,
    )
    shown = await stayline("sessions", "show", wire.session_id, "--json", "--redis", stack.redis)
    turn = json.loads(shown.out)["turns"][0]
    times = [
        turn[f"{name}_ms"]
        for name in ("speech_end", "transcript", "first_token", "first_audio", "done")
    ]
    assert (times == sorted(times), times[0]) == (True, -512)


async def test_an_invalid_traceparent_does_no_harm(stack, site, collector):
    url, spans = collector
    gateway, _ = await asyncio.gather(
        stack.gateway(f"--otlp-endpoint={url}"), stack.worker("parrot")
    )
    await (await site.ga(gateway.url, model="parrot", traceparent="é" * 500)).settle()
    ((_, opened),) = await until(lambda: spans["open"])
    assert not opened.parent_span_id
