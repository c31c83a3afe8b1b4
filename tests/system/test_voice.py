"""The voice adapter with real models and recorded speech, with processes killed mid-answer."""

import asyncio
import difflib
import re

import pytest

from broker.schema.keys import process_name
from stayline import Audio, AudioFormat, connect, events
from stayline_cli.recording import SENTENCE, read_recording
from tests.support.calls import ask, next_of
from tests.support.command import stayline
from tests.support.models import SMALLEST_CHAT
from tests.support.waiting import until

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

MODELS = ["-ostt=openai/whisper-base", "-ochat=HuggingFaceTB/SmolLM2-135M-Instruct"]
MAX_TOKENS = 70
SMALL = [*MODELS, f"-omax_tokens={MAX_TOKENS}"]
FORMATS = dict.fromkeys(("input_format", "output_format"), AudioFormat("pcm16", 16_000))
STORY = "Tell me a long story about the man that I describe next."


def words(text):
    return re.findall(r"[a-z]+", text.lower())


async def speak(call, speech):
    await call.send_text(STORY, respond=False)
    for frame in speech.frames(0.1):
        await call.append_audio(frame)
    await call.commit()
    return (await next_of(call, events.InputTranscribed)).transcript


async def read_response(call, after_first_sentence=None):
    """Read a response to its end, and return its sentences and its audio."""
    sentences, sound = [], b""
    while not isinstance(event := await anext(call), events.ResponseDone):
        if isinstance(event, events.TranscriptDelta):
            sentences.append(event.delta)
            if after_first_sentence and len(sentences) == 1:
                await after_first_sentence()
        elif isinstance(event, events.AudioDelta):
            sound += event.delta
    was_cut = event.response.usage.output_tokens == MAX_TOKENS
    assert event.response.status == ("incomplete" if was_cut else "completed")
    assert event.response.output[0].content[0].transcript == "".join(sentences)
    return sentences, Audio(sound, FORMATS["output_format"])


@pytest.mark.manual
async def test_the_answer_is_complete_when_its_gateway_is_killed(stack, store):
    first, second, _ = await asyncio.gather(
        stack.gateway(), stack.gateway(), stack.worker("voice", *SMALL)
    )
    async with connect([first.url, second.url], model="voice", **FORMATS) as call:

        async def kill_the_gateway():
            await first.process.kill()
            assert (await store.lease(call.session.id)).operations, "the model had finished"

        heard = await speak(call, read_recording(SENTENCE))
        sentences, sound = await read_response(call, kill_the_gateway)
        assert (call.gateway, call.resumes) == (second.url, 1)
    assert words(heard) == words("He was not an ill-disposed young man")
    async with connect(second.url, model="voice", **FORMATS) as listener:
        spoken = await speak(listener, sound)
    assert len(sentences) > 1
    # Whisper gets a few words wrong. A lost or repeated sentence would lower the ratio far more.
    assert difflib.SequenceMatcher(None, words(spoken), words("".join(sentences))).ratio() > 0.9


@pytest.mark.manual
async def test_the_answer_continues_without_a_repeat_when_its_worker_is_killed(stack, store):
    gateway = await stack.gateway()
    for _ in range(2):
        await stack.worker("voice", *SMALL)

    async def answer(kill):
        async with connect(gateway.url, model="voice", **FORMATS) as call:

            async def kill_the_worker():
                worker = (await store.lease(call.session.id)).worker
                await stack.nodes[process_name(worker)].process.kill()

            await speak(call, read_recording(SENTENCE))
            sentences, _ = await read_response(call, kill and kill_the_worker)
            return sentences, (await store.lease(call.session.id)).term

    undisturbed, _ = await answer(kill=False)
    assert await answer(kill=True) == (undisturbed, 2)


@pytest.mark.manual
async def test_a_call_on_three_pools_survives_the_death_of_each_of_its_four_workers(stack, store):
    flags = {
        "stt": ["-omodel=openai/whisper-tiny"],
        "chat": [f"-omodel={SMALLEST_CHAT}"],
        "tts": [],
        "voice": [
            *(f"-o{s}_pool={s}" for s in ("stt", "chat", "tts")),
            f"-omax_tokens={MAX_TOKENS}",
        ],
    }
    gateway = await stack.gateway()
    for adapter, options in flags.items():
        await asyncio.gather(*(stack.worker(adapter, *options) for _ in range(2)))

    async def kill_while_it_works(model):
        async def busy():
            leases = [lease async for lease in store.sessions() if lease.model == model]
            return [lease.worker for lease in leases if lease.operations and lease.worker]

        await stack.nodes[process_name((await until(busy))[0])].process.kill()

    async def kill_the_rest():
        for model in ("chat", "tts", "voice"):
            await kill_while_it_works(model)

    async with connect(gateway.url, model="voice", **FORMATS) as call:
        expected = await speak(call, read_recording(SENTENCE))
        undisturbed, _ = await read_response(call)
    async with (
        asyncio.TaskGroup() as tasks,
        connect(gateway.url, model="voice", **FORMATS) as call,
    ):
        tasks.create_task(kill_while_it_works("stt"))
        assert await speak(call, read_recording(SENTENCE)) == expected
        sentences, sound = await read_response(call, kill_the_rest)
    assert "".join(sentences) == "".join(undisturbed)
    assert sum(not child.running for child in stack.children) == len(flags)
    async with connect(gateway.url, model="voice", **FORMATS) as listener:
        spoken = await speak(listener, sound)
        await listener.cancel_response()
    assert difflib.SequenceMatcher(None, words(spoken), words("".join(sentences))).ratio() > 0.9


async def test_a_text_conversation_works_with_models_loaded_from_folders(stack, tmp_path):
    from huggingface_hub import hf_hub_download, snapshot_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    for name in (voice, f"{voice}.json"):
        (tmp_path / name.rpartition("/")[2]).symlink_to(
            hf_hub_download("rhasspy/piper-voices", name)
        )
    chat = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    gateway, _ = await asyncio.gather(
        stack.gateway(),
        stack.worker("voice", MODELS[0], f"-ochat={chat}", f"-otts={tmp_path}", "-omax_tokens=20"),
    )
    async with connect(gateway.url, model="voice", modalities=["text"]) as call:
        assert "Paris" in await ask(call, "What is the capital of France?")
        await call.send_text("word " * 10_000)
        assert (await next_of(call, events.Error)).error.code == "context_length_exceeded"
        await next_of(call, events.ResponseDone)
        assert "Rome" in await ask(call, "What is the capital of Italy?")


@pytest.mark.manual
async def test_the_voice_adapter_passes_check_adapter_and_names_a_model_it_cannot_load(tmp_path):
    result = await stayline("check-adapter", "voice", *MODELS, "-omax_tokens=16")
    assert result.status == 0, result
    result = await stayline("check-adapter", "voice", f"-ostt={tmp_path}")
    assert f"Cannot load stt={tmp_path}" in result.failure()
