"""`voice` with its stages in the pools `stt`, `chat` and `tts`."""

from types import SimpleNamespace

import pytest

from gateway.auth.keys import add_key
from stayline import LoadContext, StaylineError
from tests.support.moves import force_takeover
from tests.support.openai_server import STALL, delta, saying, wav
from tests.support.waiting import until
from tests.workers.adapters.voice.calls import (
    CLOCK,
    TRANSCRIPT_DELTA,
    ask,
    calling,
    calls_of,
    contents,
    done,
    failure,
    speak,
    transcript_of,
)
from workers import loader

STAGES = ("stt", "chat", "tts")
POOLS = {f"{stage}_pool": stage for stage in STAGES}
HEADER = 44


@pytest.fixture
async def start(site, store, server):
    """Starts a worker of a pool whose stage is on `server`, or of `voice` on the three pools."""
    adapters, context = [], LoadContext(model="test", slots=8)

    async def start(name, **options):
        given = POOLS if name == "voice" else {"model": "any", "url": server.url}
        adapters.append(adapter := loader.build(name, given | options))
        await adapter.load(context)
        return await site.worker(adapter, model="test" if name == "voice" else name)

    yield start
    async for lease in store.sessions():
        await store.end(lease.id, "test_over")
    for adapter in adapters:
        await adapter.sleep(context)


async def call_on_pools(site, start):
    workers = {name: await start(name) for name in STAGES}
    await start("voice", language="en")
    return await site.ga((await site.gateway()).url), workers


async def take_over(site, start, workers, stage):
    await start(stage)
    (lease,) = [lease async for lease in site.store.sessions() if lease.model == stage]
    await force_takeover(site, workers[stage], SimpleNamespace(session_id=lease.id))


def speech_of(*sentences):
    return b"".join(wav(sentence)[HEADER:] for sentence in sentences)


async def test_a_spoken_turn_and_a_tool_call_go_through_the_pools(site, server, start):
    wire, _ = await call_on_pools(site, start)
    await wire.update(tools=[CLOCK], audio={"input": {"turn_detection": None}})
    server.script["completions"] += [saying("It is noon.", " Anything else?"), calling("clock")]
    await speak(wire)
    assert (await done(wire))["status"] == "completed"
    assert contents(server.asked["completions"][0])[-1] == "What time is it?"
    assert server.asked["transcriptions"][0]["language"] == "en"
    assert wire.audio == speech_of("It is noon.", "Anything else?")
    assert calls_of(await ask(wire, "And now?")) == [("clock", "{}")]


async def test_a_cancel_stops_the_chat_and_the_speech(site, server, start):
    wire, _ = await call_on_pools(site, start)
    server.script["completions"].append([delta(content="One. Two"), STALL])
    server.script["speech"].append([wav("A long sentence")[:2000], STALL])
    await wire.say("Count")
    await wire.until(TRANSCRIPT_DELTA)
    await wire.send("response.cancel")
    assert (await done(wire))["status"] == "cancelled"
    await until(lambda: server.hung_up == 2)


async def test_an_answer_goes_on_when_its_chat_worker_is_lost(site, server, start):
    wire, workers = await call_on_pools(site, start)
    server.script["completions"] += [[delta(content="One. Tw"), STALL], saying(" Two.")]
    await wire.say("Count")
    await wire.until(TRANSCRIPT_DELTA)
    await take_over(site, start, workers, "chat")
    assert (await done(wire))["status"] == "completed"
    assert (transcript_of(wire), wire.audio) == ("One. Two.", speech_of("One.", "Two."))


async def test_a_sentence_goes_on_when_its_speech_worker_is_lost(site, server, start):
    wire, workers = await call_on_pools(site, start)
    server.script["speech"].append([wav("Fine.")[: HEADER + 960], STALL])
    await wire.say("How are you?")
    await wire.until(TRANSCRIPT_DELTA)
    await take_over(site, start, workers, "tts")
    assert (await done(wire))["status"] == "completed"
    assert (transcript_of(wire), wire.audio) == ("Fine.", speech_of("Fine."))


async def test_an_absent_pool_fails_the_answer_with_the_failure_sentence(site, server, start):
    await start("tts")
    voice = await start("voice", failure_sentence="Sorry.")
    wire = await site.ga((await site.gateway()).url)
    await until(lambda: voice.service._adapter._replicas.failure_speech)
    await wire.say("Hello")
    assert "'chat' has never had a worker" in (await failure(wire))["message"]
    assert wire.audio == speech_of("Sorry.")
    await start("chat")
    await ask(wire, "Hello again")


async def test_a_pool_of_another_stage_says_so(site, start):
    await start("tts")
    await start("voice", chat_pool="tts")
    wire = await site.ga((await site.gateway()).url)
    await wire.say("Hello")
    assert (await failure(wire))["code"] == "wrong_pool"


async def test_a_tenant_that_names_the_pools_can_call_each_by_itself(site, start, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[tenants.a]\nmodels = ["stt", "chat", "tts"]\n')
    key, url = add_key(keys, "a"), (await site.gateway(keys=keys)).url
    for stage in STAGES:
        await start(stage)
    stt, chat, tts = [await site.ga(url, key, model=stage) for stage in STAGES]
    await stt.update(audio={"input": {"turn_detection": None}})
    await speak(stt)
    assert (await done(stt))["output"][0]["content"][0]["text"] == "What time is it?"
    assert (await ask(chat, "Hello"))["output"][0]["content"][0]["text"] == "Fine."
    await ask(tts, "Read this.")
    assert tts.audio == speech_of("Read this.")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("voice", {"chat_pool": "a", "chat_url": "b"}, "chat_url cannot go with chat_pool"),
        ("voice", {"tts_pool": "{a}"}, "Option tts_pool cannot be"),
        ("stt", {"chat_url": "a"}, "stt has no option 'chat_url'. It has: model, "),
        ("chat", {"max_tokens": "7"}, "chat has no option 'max_tokens'"),
        ("chat", {"extra": "{}"}, "Option extra needs url"),
        ("voice", POOLS | {"dtype": "float16"}, "dtype cannot go with chat_pool"),
    ],
)
def test_a_wrong_option_is_named(name, options, message):
    with pytest.raises(StaylineError, match=message):
        loader.build(name, options)
