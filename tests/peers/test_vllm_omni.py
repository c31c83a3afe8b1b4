"""The `relay` adapter against vLLM-Omni's own session code, and that project's playback acks."""

import base64
import io
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import soundfile
from structlog.testing import capture_logs

from stayline import Audio, LoadContext, StaylineError
from stayline_cli.local.child import Child
from tests.peers.caller import NO_TELEMETRY, seen
from tests.peers.omni.models import ANSWER, ANSWER_SECONDS
from tests.support.adapters import FORMAT, Puppet
from tests.support.sound import as_pcm16, tone
from tests.support.waiting import until
from tests.support.wire import DELTA
from workers import loader

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

SERVER = Path(__file__).with_name("omni") / "server.py"
LOAD_CONTEXT = LoadContext(model="test", slots=8)
SPEECH = as_pcm16(tone(440, 24_000, 2))


@pytest.fixture
async def omni(vllm_omni):
    """Starts vLLM-Omni's server for a model. As by default, it has one slot."""
    async with AsyncExitStack() as resources:

        async def omni(model):
            command = [sys.executable, SERVER, vllm_omni, model]
            server = await Child.start(model, command, NO_TELEMETRY)
            resources.callback(lambda: print(*server.lines, sep="\n"))
            resources.push_async_callback(server.kill)
            await server.line_with('"saw": "url"')
            return server

        yield omni


@pytest.fixture
async def relay(site, omni):
    async with AsyncExitStack() as resources:

        async def relay(server, **options):
            (url,) = seen(server, "url")
            chosen = {"url": url, "model": server.name, "dialect": "duplex", "timeout": "30"}
            await (adapter := loader.build("relay", chosen | options)).load(LOAD_CONTEXT)
            resources.push_async_callback(adapter.sleep, LOAD_CONTEXT)
            return await site.serving(adapter)

        yield relay


async def status(wire):
    return (await wire.until("response.done"))["response"]["status"]


def last_prompt(server):
    return [(each["role"], _text(each.get("content"))) for each in seen(server, "prompt")[-1]]


def _text(content):
    if isinstance(content, list):
        return " ".join(part.get("text", part["type"]) for part in content)
    return content


async def test_qwen_keeps_what_was_heard_over_several_turns(site, omni, relay):
    server = await omni("qwen")
    with pytest.raises(StaylineError, match="auto_response is unsupported"):
        await relay(server)
    wire = await site.open(await relay(server, live="false"), instructions="Be brief")

    await wire.append(SPEECH)
    await wire.commit()
    assert await status(wire) == "completed"
    assert len(wire.audio) == FORMAT.byte_count(ANSWER_SECONDS)

    await wire.append(bytes(9600))
    await wire.commit()
    assert "response_create_without_input" in (await wire.error())["message"]
    assert await status(wire) == "failed"

    await wire.say("Go on, endless")
    await wire.until(DELTA)
    await wire.send("barge_in")
    assert await status(wire) == "cancelled"

    await wire.say("And?")
    assert await status(wire) == "completed"
    await wire.send("playback.ack", played_ms=500, truncate=True)
    await wire.say("Stop")
    assert await status(wire) == "completed"
    await until(lambda: len(seen(server, "prompt")) == 4)
    assert last_prompt(server) == [
        ("system", "Be brief"),
        ("user", "audio"),
        ("assistant", ANSWER),
        ("user", "Go on, endless"),
        ("assistant", "One two three four"),
        ("user", "And?"),
        ("assistant", "One two"),
        ("user", "Stop"),
    ]


async def test_qwen_calls_a_tool_and_answers_its_result(site, omni, relay):
    server = await omni("qwen")
    url = await relay(server, live="false")
    wire = await site.open(url, tools=[{"type": "function", "name": "clock"}])
    await wire.say("What time is it?")
    (call,) = (await wire.until("response.done"))["response"]["output"]
    for call_id, expected in (("call_unknown", "failed"), (call["call_id"], "completed")):
        item = {"type": "function_call_output", "call_id": call_id, "output": "12:00"}
        await wire.send("conversation.item.create", item=item)
        await wire.send("response.create")
        if expected == "failed":
            assert "invalid_function_call_output" in (await wire.error())["message"]
        assert await status(wire) == expected
    assert len(wire.audio) == FORMAT.byte_count(ANSWER_SECONDS)
    await until(lambda: len(seen(server, "prompt")) == 2)
    assert last_prompt(server)[-1] == ("tool", "12:00")


async def test_personaplex_gets_every_frame_and_a_late_persona(site, omni, relay):
    server = await omni("personaplex")
    wire = await site.ga(await relay(server, input_encoding="pcm_f32le"))
    await wire.update(instructions="Be a pirate", audio={"output": {"voice": "marin"}})
    with capture_logs() as logs:
        await wire.stream(SPEECH, frame=FORMAT.byte_count(0.2))
        while len(wire.audio) < len(SPEECH):
            await wire.until(DELTA)
    assert wire.audio[: len(SPEECH)] == SPEECH
    assert [log["fields"] for log in logs if log["event"] == "settings ignored"] == [["voice"]]

    await wire.update(instructions="Be a poet", audio={"output": {"voice": "NATM1.pt"}})
    error = (await wire.until("response.done"))["response"]["status_details"]["error"]
    assert "voice_update_after_audio_unsupported" in error["message"]
    await wire.append(SPEECH)
    await until(lambda: len(seen(server, "config")) == 2)
    configs = [list(config.values()) for config in seen(server, "config")]
    assert configs == [["Be a pirate", "NATF2.pt"], ["Be a poet", "NATM1.pt"]]


async def test_nemotron_gets_appends_of_80_ms(site, omni, relay):
    server = await omni("nemotron")
    wire = await site.open(await relay(server), instructions="Be brief")
    await wire.append(SPEECH)
    await until(lambda: len(seen(server, "frame")) == 25)
    assert seen(server, "frame") == [[1280, 16_000]] * 25
    assert seen(server, "config") == [{"instructions": "Be brief"}]


@pytest.mark.parametrize("source", ["client", "worker"])
async def test_minicpm_gets_its_reference_voice(site, omni, relay, tmp_path, source):
    server = await omni("minicpm")
    soundfile.write(voice := io.BytesIO(), tone(220, 16_000, 0.5), 16_000, format="WAV")
    (file := tmp_path / "voice.wav").write_bytes(voice.getvalue())
    url = await relay(server, **({"ref_audio": str(file)} if source == "worker" else {}))
    session = {"overlap_policy": "listen_only", "playback_commit_policy": "ack_only"}
    if source == "client":
        session["ref_audio"] = (
            f"data:audio/wav;base64,{base64.b64encode(voice.getvalue()).decode()}"
        )
    wire = await site.open(url, extra_body={"force_listen_count": 0}, **session)
    await wire.append(SPEECH)
    await until(lambda: len(seen(server, "frame")) == 2)
    assert seen(server, "ref_audio")[-1] == 8000


async def test_a_truncating_ack_has_the_same_effect_as_on_vllm_omni(site, omni):
    """A truncating ack is final, and may move the position back."""

    async def acknowledge(wire):
        await wire.say("Count")
        item_id = (await wire.until(DELTA))["item_id"]
        await wire.until("response.done")
        await wire.send("playback.ack", item_id=item_id, played_ms=2000)
        await wire.until("playback.acknowledged")
        ack = {"played_ms": 2000, "committed_ms": 1000, "truncate": True}
        await wire.send("playback.ack", item_id=item_id, **ack)
        reply = (await wire.until("playback.acknowledged"))["event"]
        return {name: reply.get(name) for name in ack}

    server, model = await omni("qwen"), Puppet()
    theirs = await site.dial(seen(server, "url")[0], query={"autostart": "0"})
    theirs._session_ids = set()
    await theirs.send("session.update", session={"output_audio_format": "pcm16"})
    model.play(Audio(bytes(FORMAT.byte_count(ANSWER_SECONDS)), FORMAT, ANSWER), None)
    ours = await site.open(await site.serving(model))
    assert await acknowledge(ours) == await acknowledge(theirs)
