"""The part of the local chat stage that runs on the event loop. `ChatRunner` runs the model."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import structlog
import torch
from msgspec import Struct
from msgspec.structs import replace

from stayline import Incomplete, StaylineError, Usage
from stayline.engine import Engine, Prompt, Request, Sampling, pack, unpack
from stayline.engine.metrics import HANDED_OVER_BYTES
from workers.adapters.voice.history import older_than, without
from workers.adapters.voice.local.answer_reader import AnswerFormat, AnswerReader
from workers.adapters.voice.local.chat_runner import ChatRunner, Output
from workers.adapters.voice.local.devices import is_out_of_memory
from workers.adapters.voice.local.kv import token_count
from workers.adapters.voice.local.language_model import LanguageModel
from workers.adapters.voice.local.prompts import Prompts
from workers.adapters.voice.local.sequence import KVCache, Turn
from workers.adapters.voice.options import Options
from workers.adapters.voice.settings import warn_ignored
from workers.adapters.voice.stages import CallStart, Chat, LastPiece, Piece, Question

_log = structlog.get_logger()

_CPU_BUDGET = 2 * 2**30
# The remaining memory is for activations, and for the other stages on the device.
_GPU_BUDGET_FRACTION = 0.4
_PART_OVERHEAD = 1024
# A session keeps one row for its conversation, so its out-of-band responses need other rows.
_ROWS_PER_SLOT = 2


class _Answer(Struct):
    response_id: str
    prompt: list[int]
    tokens: list[int]
    correction: int = 0
    """What to add to the number of `tokens`, if their start was encoded again from its text."""


class _Header(Struct, kw_only=True):
    """The first part of an exported cache. One part for each layer follows."""

    fingerprint: str
    first_turn: str | None
    answer: _Answer | None
    cached: list[int]


class _Layer(Struct):
    keys: torch.Tensor
    values: torch.Tensor


class _Call:
    def __init__(self) -> None:
        self.request: Request[Turn, Output, KVCache] | None = None
        self.turns = 0
        self.first_turn: str | None = None
        """The id of the oldest turn that still fits in the prompt."""
        self.instruction_tokens = 0
        self.answer: _Answer | None = None
        self.imported: KVCache | None = None


class LocalChat(Chat):
    def __init__(self, model: LanguageModel, options: Options, slots: int) -> None:
        self._model = model
        self._prompts = Prompts(model.tokenizer)
        self._format = AnswerFormat(model)
        self._repetition_penalty = options.repetition_penalty
        budget = budget_bytes(model, options.kv_budget_mb) // max(model.token_bytes, 1)
        self._budget = budget
        self._context = min(options.context_tokens, model.positions or budget, budget)
        if self._context <= options.max_tokens:
            raise ValueError(
                f"max_tokens={options.max_tokens} leaves no room for a prompt: the model, "
                f"context_tokens and kv_budget_mb allow {self._context} tokens in all"
            )
        self._rows = slots * _ROWS_PER_SLOT
        runner = _runner(model, min(budget, self._rows * self._context))
        self._runner: ChatRunner | None = runner
        self._wants_graphs = options.cuda_graphs
        self._engine = Engine(runner, stage="chat", rows=self._rows)
        self._calls: dict[str, _Call] = {}

    async def warm_up(self) -> None:
        if self._wants_graphs:
            self._wants_graphs = False
            await asyncio.to_thread(self._capture_graphs)
        await super().warm_up()

    def _capture_graphs(self) -> None:
        if self._model.device.type != "cuda" or self._model.empty_layers is None:
            _log.warning("cuda_graphs is ignored: it needs CUDA and a model that can be batched")
            return
        assert self._runner is not None
        try:
            self._runner.capture_graphs(self._rows, self._context)
        except RuntimeError as error:
            raise ValueError(f"cannot capture the chat model for cuda_graphs: {error}") from error

    async def generate(self, question: Question) -> AsyncGenerator[Piece]:
        question = self._with_usable_tools(question)
        call = (
            _Call()
            if question.out_of_band
            else self._calls.setdefault(question.session_id, _Call())
        )
        try:
            answer = await self._answer(call, question)
            reader = AnswerReader(self._format, answer.prompt, question.tools)
            yielded = len(question.prefix)
            counted = decoded = question.prefix_tokens - answer.correction
            reader.add(answer.tokens[:decoded])
            async with aclosing(self._generate_tokens(call, question, answer)) as steps:
                async for _ in steps:
                    while decoded < len(answer.tokens):
                        had_begun_call = reader.has_begun_call
                        reader.add([answer.tokens[decoded]])
                        decoded += 1
                        if text := reader.text[yielded:]:
                            yield Piece(text, decoded - counted)
                            yielded, counted = len(reader.text), decoded
                        if reader.has_begun_call and not had_begun_call:
                            yield CallStart()
        finally:
            if question.out_of_band and call.request is not None:
                call.request.abort()
        total = len(answer.tokens) + answer.correction
        reader.finish(is_cut=(is_cut := total >= question.max_tokens))
        if text := reader.text[yielded:]:
            yield Piece(text, decoded - counted)
        yield LastPiece(
            calls=tuple(reader.calls) if question.tools else (),
            usage=Usage(input_tokens=len(answer.prompt), output_tokens=total),
            cut=Incomplete() if is_cut else None,
        )

    def _with_usable_tools(self, question: Question) -> Question:
        if not question.tools or question.tool_choice == "none":
            return replace(question, tools=())
        if not (self._prompts.shows_tools and self._format.has_calls):
            cause = "The chat model's template does not support tools"
            if question.tool_choice == "required":
                raise StaylineError("unsupported_parameter", cause)
            warn_ignored(question.session_id, "tools", cause)
            return replace(question, tools=())
        if question.tool_choice == "required" and self._format.call_start is None:
            warn_ignored(question.session_id, "tool_choice", "This model cannot be made to call")
        return question

    async def _answer(self, call: _Call, question: Question) -> _Answer:
        """Return the tokens so far: those that came with a handover, or else the prefix's."""
        if (answer := call.answer) is not None and answer.response_id == question.response_id:
            reader = AnswerReader(self._format, answer.prompt, question.tools)
            reader.add(answer.tokens)
            if reader.text.startswith(question.prefix):
                return answer
        start = question.prefix
        if question.tools and question.tool_choice == "required":
            start = start or self._format.call_start or ""
        length = len(self._format.start_tokens([], question.prefix))
        used = question.prefix_tokens or length
        prompt = await self._prompt(
            call, question, self._context - question.max_tokens + min(used - length, 0)
        )
        tokens = self._format.start_tokens(prompt, start)
        correction = question.prefix_tokens and question.prefix_tokens - len(tokens)
        call.answer = _Answer(question.response_id, prompt, tokens, correction)
        return call.answer

    async def _prompt(self, call: _Call, question: Question, limit: int) -> list[int]:
        history, ids = question.history, [item.id for item in question.history]
        if call.first_turn in ids and question.settings.truncation != "disabled":
            history = without(history, older_than(history, ids.index(call.first_turn)))
        prompt, kept = await asyncio.to_thread(
            self._prompts.fit, replace(question, history=history), limit
        )
        first, first_kept = (
            [i.id for i in items if i.role == "user"][:1] for items in (history, kept)
        )
        if first_kept and first_kept != first:
            call.first_turn = first_kept[0]
        call.instruction_tokens = await asyncio.to_thread(
            self._prompts.instruction_tokens, question, prompt
        )
        return prompt

    async def _generate_tokens(
        self, call: _Call, question: Question, answer: _Answer
    ) -> AsyncGenerator[None]:
        """Add tokens to `answer`, and yield after each step. If out of memory, trim the prompt."""
        yield
        while len(answer.tokens) + answer.correction < question.max_tokens:
            request = self._begin_turn(call, question, answer)
            try:
                async for output in request:
                    if output.turn == call.turns:
                        answer.tokens += [] if output.token is None else [output.token]
                        yield
                        if output.is_last:
                            return
                return
            except StaylineError as error:
                if error.code != "out_of_memory":
                    raise
                try:
                    answer.prompt = await self._prompt(call, question, len(answer.prompt) - 1)
                except StaylineError:
                    raise error from None
            finally:
                request.pause()

    def _begin_turn(
        self, call: _Call, question: Question, answer: _Answer
    ) -> Request[Turn, Output, KVCache]:
        sampling = Sampling(
            max_tokens=question.max_tokens - answer.correction,
            temperature=question.temperature or 0,
            # A tool call must repeat its punctuation.
            repetition_penalty=1 if question.tools else self._repetition_penalty,
            seed=zlib.crc32(question.response_id.encode()),
        )
        call.turns += 1
        prompt = Prompt(
            tokens=tuple(answer.prompt), written=tuple(answer.tokens), sampling=sampling
        )
        turn = Turn(call.turns, prompt, call.instruction_tokens)
        if call.request is None or call.request.ended:
            call.request = self._engine.submit(
                turn, client_id=question.session_id, state=call.imported
            )
            call.imported = None
        else:
            call.request.send(turn)
        return call.request

    def forget(self, session_id: str) -> None:
        if (call := self._calls.pop(session_id, None)) and call.request is not None:
            call.request.abort()

    async def export_cache(self, session_id: str, max_bytes: int) -> AsyncIterator[bytes]:
        if (call := self._calls.get(session_id)) is None:
            return
        cache, answer = call.imported, call.answer
        if call.request is not None and answer is not None:
            # The copy delays the other calls' answers, so make it only if it can be sent.
            if (len(answer.prompt) + len(answer.tokens)) * self._model.token_bytes <= max_bytes:
                cache = await call.request.export(free=True)
            else:
                call.request.abort()
        header = _Header(
            fingerprint=self._model.fingerprint,
            first_turn=call.first_turn,
            answer=answer,
            cached=cache.tokens if cache else [],
        )
        layers = cache.layers if cache else []
        size = len(pack(header)) + len(header.cached) * self._model.token_bytes
        if size + len(layers) * _PART_OVERHEAD > max_bytes:
            # Send only the tokens. They are enough to continue the answer word for word.
            header.cached, layers = [], []
        for payload in (header, *(_Layer(*layer) for layer in layers)):
            yield (part := await asyncio.to_thread(pack, payload))
            HANDED_OVER_BYTES.labels("chat", "out").inc(len(part))

    async def import_cache(self, session_id: str, parts: AsyncIterator[bytes]) -> None:
        header = unpack(await anext(parts), _Header)
        if header.fingerprint != self._model.fingerprint:
            raise StaylineError("cache_of_another_model", "Cache of another model or dtype")
        self._calls[session_id] = call = _Call()
        call.first_turn, call.answer, layers = header.first_turn, header.answer, []
        async for part in parts:
            layer = await asyncio.to_thread(unpack, part, _Layer)
            layers.append((layer.keys, layer.values))
            HANDED_OVER_BYTES.labels("chat", "in").inc(len(part))
        if layers and token_count(layers) == len(header.cached):
            call.imported = KVCache(header.cached, layers)
            self._evict_imports()

    def _evict_imports(self) -> None:
        """Drop the oldest imported caches that exceed the budget. Unused imports take host RAM."""
        room = self._budget
        for call in reversed(self._calls.values()):
            if call.imported is not None and (room := room - len(call.imported.tokens)) < 0:
                call.imported = None

    def check_health(self, step_timeout: float) -> None:
        self._engine.check_health(step_timeout)

    async def stop(self) -> int:
        await self._engine.stop()
        # Free the KV cache even if a session still refers to this stage.
        self._runner = None
        return self._model.weight_bytes


def _runner(model: LanguageModel, tokens: int) -> ChatRunner:
    try:
        return ChatRunner(model, tokens)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    megabytes = tokens * model.token_bytes // 2**20
    raise ValueError(f"{model.device} has no room for {megabytes} MB of KV cache: set kv_budget_mb")


def budget_bytes(model: LanguageModel, megabytes: int | None) -> int:
    if megabytes is not None:
        return megabytes * 2**20
    if model.device.type != "cuda":
        return _CPU_BUDGET
    return int(torch.cuda.mem_get_info(model.device)[0] * _GPU_BUDGET_FRACTION)
