"""The `voice` adapter with local models, run in this process so that tests can watch each step."""

import asyncio
import json
import sys
import threading
import weakref
from contextlib import aclosing

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from stayline import Audio, Item, LoadContext, StaylineError
from tests.release.released import HERE, unpack_release
from tests.support.command import run
from tests.support.metrics import own
from tests.support.sound import sentence
from tests.support.waiting import until
from tests.workers.adapters.voice.calls import ask, ignored
from workers import loader
from workers.adapters.voice.options import Options
from workers.adapters.voice.stages import INPUT_FORMAT, LastPiece, Question, Speech

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

LOAD_CONTEXT = LoadContext(model="test", slots=8)


def prefilled():
    return own("stage_tokens_total", stage="chat", kind="prefilled")


def question(*texts, id="resp", **fields):
    history = [
        Item(id=f"item_{n}", role="assistant" if n % 2 else "user", modality="text", text=text)
        for n, text in enumerate(texts)
    ]
    fields = {"instructions": "Be brief", "max_tokens": 30, "history": history} | fields
    return Question(session_id="call", response_id=id, **fields)


async def generate(chat, asked, pieces=None):
    text = []
    async with aclosing(chat.generate(asked)) as answer:
        async for piece in answer:
            if isinstance(piece, LastPiece):
                return "".join(text), piece.usage
            text.append(piece.text)
            if len(text) == pieces:
                return "".join(text), None


@pytest.fixture
async def chat(folder_of, device):
    from workers.adapters.voice.local.chat import LocalChat
    from workers.adapters.voice.local.language_model import LanguageModel

    chats = []

    def chat(seed=0, dtype="float32", **options):
        model = LanguageModel(folder_of("llama", seed), device, dtype)
        chats.append(LocalChat(model, Options(max_tokens=30, **options), slots=2))
        return chats[-1]

    yield chat
    for each in chats:
        await each.stop()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("max_bytes", [2**20, 2048], ids=["whole", "too large"])
async def test_a_sampled_answer_continues_word_for_word_after_a_handover(chat, dtype, max_bytes):
    old, new, unmoved = (chat(dtype=dtype) for _ in range(3))
    prefix, _ = await generate(old, question("Hello", temperature=0.2), pieces=5)
    await new.import_cache("call", old.export_cache("call", max_bytes))
    before = prefilled()
    rest, _ = await generate(new, question("Hello", temperature=0.2, prefix=prefix))
    assert (prefilled() == before) == (max_bytes > 2048)
    # In low precision, prefilling and decoding the same tokens round differently.
    if dtype == "float32" or max_bytes > 2048:
        assert prefix + rest == (await generate(unmoved, question("Hello", temperature=0.2)))[0]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
async def test_an_answer_continues_from_the_cache_of_a_released_worker(chat, folder_of, tmp_path):
    async def received():
        for part in parts:
            yield bytes.fromhex(part)

    if not await unpack_release(tmp_path):
        pytest.skip("This test needs the project's git history")
    program = (sys.executable, HERE / "export_chat_cache.py", folder_of("llama", 0))
    result = await run(*program, PYTHONPATH=str(tmp_path))
    assert result.status == 0, result.err
    whole, prefix, parts = json.loads(result.out)
    await (new := chat()).import_cache("call", received())
    before = prefilled()
    rest, _ = await generate(new, question("Hello", temperature=0.2, prefix=prefix))
    assert (prefix + rest, prefilled()) == (whole, before)


@pytest.mark.parametrize("other", [{"seed": 1}, {"dtype": "bfloat16"}])
async def test_another_models_cache_is_refused_and_the_answer_rebuilt(chat, other):
    old, new = chat(), chat(**other)
    prefix, _ = await generate(old, question("Hello"), pieces=5)
    with pytest.raises(StaylineError, match="another model"):
        await new.import_cache("call", old.export_cache("call", 2**20))
    before = prefilled()
    rest, usage = await generate(new, question("Hello", prefix=prefix))
    assert rest
    assert prefilled() - before > usage.input_tokens


async def test_a_full_context_drops_several_old_turns_at_a_time(chat):
    stage, texts, reads = chat(context_tokens=330), [], []
    for turn in range(30):
        texts.append(f"This is question number {turn}.")
        before = prefilled()
        _, usage = await generate(stage, question(*texts, id=str(turn), max_tokens=1))
        reads.append(prefilled() - before)
        texts.append("Yes.")
        assert usage.input_tokens < 330
    prompt = stage._model.tokenizer.decode(stage._calls["call"].answer.prompt)
    assert ("number 0." in prompt, "number 29." in prompt, "Be brief" in prompt) == (
        False,
        True,
        True,
    )
    assert 1 <= sum(read > 100 for read in reads) <= 5


async def test_out_of_memory_drops_old_turns_and_fails_only_if_none_are_left(chat):
    import torch

    def too_little_memory(_, inputs):
        if len(inputs[0][0]) > 100:
            raise torch.OutOfMemoryError

    (stage := chat())._model.module.model.embed_tokens.register_forward_pre_hook(too_little_memory)
    text, usage = await generate(stage, question(*["Some words here."] * 21))
    assert text
    assert usage.input_tokens <= 100
    with pytest.raises(StaylineError, match=r"The chat stage failed.*out_of_memory"):
        await generate(stage, question("word " * 150, id="next"))


async def test_a_second_call_prefills_only_what_follows_the_same_instructions(chat):
    stage, reads = chat(), []
    for call, word in enumerate(["Help. ", "Help. ", "Sell. "]):
        asked = question(f"I am caller {call}", instructions=word * 50, max_tokens=1)
        before = prefilled()
        await generate(stage, replace(asked, session_id=str(call)))
        reads.append(prefilled() - before)
    assert reads[1] < 15 < 100 < min(reads[0], reads[2])


async def test_cuda_graphs_change_no_answer_and_are_ignored_on_a_cpu(chat, device):
    plain, captured = chat(), chat(cuda_graphs=True, context_tokens=256)
    with capture_logs() as logs:
        await captured.warm_up()
    assert any("cuda_graphs is ignored" in log["event"] for log in logs) == (device.type == "cpu")
    assert await generate(captured, question("Hello")) == await generate(plain, question("Hello"))


async def test_a_barge_in_stops_each_stage_within_one_step(site, folder_of, device, monkeypatch):
    from workers.adapters.voice.local.chat_runner import ChatRunner
    from workers.adapters.voice.local.speaker import Piper
    from workers.adapters.voice.local.transcriber import Whisper

    options = {"stt": "openai/whisper-tiny", "chat": folder_of("llama"), "device": str(device)}
    await (voice := loader.build("voice", options)).load(LOAD_CONTEXT)
    url = await site.serving(voice)
    for runner in (Whisper, ChatRunner, Piper):
        batches, may_end = [], threading.Event()

        def blocking_step(self, batch, step=runner.step, batches=batches, may_end=may_end):
            if batches or batch.new:
                batches.append(batch)
                may_end.wait(30)
            return [] if batch.new else step(self, batch)

        with monkeypatch.context() as patch:
            patch.setattr(runner, "step", blocking_step)
            wire = await site.open(url)
            await wire.append(sentence(silence=0))
            await wire.commit()
            await until(lambda batches=batches: batches)
            # A transcript is wanted even without an answer, so only the close stops Whisper.
            await wire.send("barge_in")
            await wire.until("response.done")
            await wire.send("session.close")
            await wire.closed()
            await until(lambda: not +voice._calls)
            may_end.set()
            await until(lambda batches=batches: len(batches) == 2)
        assert (batches[1].aborted, batches[1].running) == ((batches[0].new[0].id,), ())
    await voice.sleep(LOAD_CONTEXT)


async def test_a_call_stays_on_its_replica_and_calls_are_balanced(site, folder_of, device):
    options = {"stt": "openai/whisper-tiny", "chat": folder_of("llama"), "max_tokens": "3"}
    voice = loader.build("voice", options | {"device": f"{device},{device}"})
    await voice.load(LOAD_CONTEXT)
    url = await site.serving(voice)
    wires = [await site.open(url, modalities=["text"]) for _ in range(4)]
    for wire in wires * 2:
        await wire.say("Hello")
        await wire.until("response.done")
    turns = [[call.turns for call in chat._calls.values()] for chat in voice._replicas.chats]
    assert turns == [[2, 2], [2, 2]]
    caches = weakref.WeakSet(chat._runner._cache for chat in voice._replicas.chats)
    await voice.sleep(LOAD_CONTEXT)
    await until(lambda: not caches)


async def test_imported_caches_stay_within_the_budget(chat):
    old, new = chat(), chat(kv_budget_mb=1)
    await generate(old, question("Hello " * 500))
    parts = [part async for part in old.export_cache("call", 2**30)]

    async def replay():
        for part in parts:
            yield part

    for number in range(20):
        await new.import_cache(f"call {number}", replay())
    kept = [call.imported is not None for call in new._calls.values()]
    assert kept == sorted(kept)
    assert 0 < sum(kept) * sum(map(len, parts[1:])) < 1.01 * 2**20


async def test_whisper_follows_each_sessions_language_and_prompt(device):
    from workers.adapters.voice.local.transcriber import LocalTranscriber, Whisper

    stage = LocalTranscriber(Whisper("openai/whisper-tiny", "en", device, "float32"), 8)
    audio = Audio(sentence(INPUT_FORMAT, silence=0), INPUT_FORMAT)

    async def transcribe(**hints):
        speech = Speech(session_id="hints", audio=audio, **hints)
        return "".join([piece async for piece in stage.transcribe(speech)])

    with capture_logs() as logs:
        plain, unknown, german, prompted, overlong = await asyncio.gather(
            transcribe(),
            transcribe(language="xx"),
            transcribe(language="de-DE"),
            transcribe(prompt="so we talked about the weather and then we went home"),
            transcribe(prompt="<|en|> " + " ".join(map(str, range(1000)))),
        )
    await stage.stop()
    assert plain == unknown != german
    # Whisper copies the style of its prompt, and does not repeat the prompt.
    assert (prompted.islower(), plain.islower()) == (True, False)
    assert ("young man" in prompted, "weather" in prompted) == (True, False)
    assert overlong
    assert ignored(logs) == ["language"]


async def test_piper_follows_the_speed_and_the_log_names_the_device(site, voice):
    with capture_logs() as logs:
        url, lengths = await site.serving(await voice(tts_url=None, tts=None)), []
        for speed in (0.5, 1.5):
            wire = await site.ga(url)
            await wire.update(audio={"output": {"speed": speed, "voice": "marin"}})
            await ask(wire, "Hello")
            lengths.append(len(wire.audio))
    assert lengths[0] > 1.5 * lengths[1] > 0
    assert ignored(logs) == ["voice"] * 2
    assert [log["device"] for log in logs if log["event"] == "model loaded"] == ["cpu"]
