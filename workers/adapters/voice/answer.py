"""Gets the text and the tool calls of one answer, or the rest of them, from the chat stage.

A takeover, a broken stream and a false interruption all continue an answer in the same way.
"""

import json
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from stayline import FunctionCall, Item, ResponseContext, StaylineError, Usage
from workers.adapters.prefetch import prefetch
from workers.adapters.voice.sentences import SentenceSplitter
from workers.adapters.voice.stages import BrokenStream, CallStart, Chat, LastPiece, Piece, Question

# If the model pauses for this long after a sentence, the sentence is spoken without the next word.
_PAUSE_SECONDS = 0.3
_PAUSE = Piece()


class Answer:
    """With `resumes`, the last item of the question's history is the part that was heard."""

    def __init__(
        self, chat: Chat, question: Question, context: ResponseContext, resumes: Item | None
    ) -> None:
        progress = context.progress
        self._note_first_token = context.note_first_token
        self._chat = chat
        self._question = question
        self._text = progress.transcript or progress.text
        self._tokens = progress.usage.output_tokens
        self._calls = progress.calls
        self._heard = self._unheard = ""
        self._needs_model = resumes is None or resumes.status != "completed"
        if resumes is not None:
            *history, heard = question.history
            self._heard, self._unheard = heard.text, resumes.text[len(heard.text) :]
            self._question = replace(question, history=history)
        elif context.text is not None:
            self._unheard, self._needs_model = context.text, False

    async def pieces(
        self, retries: int, *, in_sentences: bool, language: str | None = None
    ) -> AsyncGenerator[Piece]:
        """Yield what the caller lacks. The `LastPiece` has the usage that was not yet counted."""
        for retries_left in range(retries, -1, -1):
            pieces = self._remaining_calls() if self._calls else self._generate()
            if in_sentences:
                # A retry drops the unfinished sentence, so the model may word it in another way.
                splitter = SentenceSplitter(language, cuts_first_clause=not self._text)
                pieces = _regroup(prefetch(pieces, heartbeat=(_PAUSE_SECONDS, _PAUSE)), splitter)
            try:
                async with aclosing(pieces):
                    async for piece in pieces:
                        if piece.text:
                            self._text += piece.text
                            self._tokens += piece.tokens
                        if isinstance(piece, LastPiece):
                            rest = piece.usage.output_tokens - self._tokens
                            yield replace(piece, usage=replace(piece.usage, output_tokens=rest))
                        elif piece.text:
                            yield piece
                return
            except BrokenStream:
                if not retries_left:
                    raise

    async def _generate(self) -> AsyncGenerator[Piece]:
        unsent = self._unheard[len(self._text) :]
        prefix = self._heard + self._text + unsent
        question = replace(self._question, prefix=prefix, prefix_tokens=self._tokens)
        if unsent:
            yield Piece(unsent)
        if not self._needs_model:
            yield LastPiece(usage=Usage())
            return
        has_output = bool(prefix)
        async with aclosing(self._ask(question)) as pieces:
            async for piece in pieces:
                if not has_output and (piece.text or isinstance(piece, CallStart)):
                    has_output = True
                    self._note_first_token()
                if isinstance(piece, LastPiece) and piece.cut and not has_output:
                    _raise_if_only_reasoning(piece, question)
                yield piece

    async def _ask(self, question: Question) -> AsyncGenerator[Piece]:
        async with aclosing(self._chat.generate(question)) as pieces:
            async for piece in pieces:
                # Not every model or server obeys this setting.
                if isinstance(piece, LastPiece) and question.settings.parallel_tool_calls is False:
                    piece = replace(piece, calls=piece.calls[:1])
                yield piece

    async def _remaining_calls(self) -> AsyncGenerator[Piece]:
        """Generate the answer again for its tool calls. The caller has the text before them."""
        async with aclosing(self._ask(self._question)) as pieces:
            async for piece in pieces:
                if isinstance(piece, LastPiece):
                    calls = _not_delivered(piece.calls, self._calls)
                    if self._question.settings.parallel_tool_calls is False:
                        calls = ()
                    yield replace(piece, text="", calls=calls)


def _raise_if_only_reasoning(last: LastPiece, question: Question) -> None:
    if last.cut and last.cut.reason == "max_output_tokens":
        raise StaylineError(
            "reasoning_limit_exceeded",
            f"The chat model used all its {question.max_tokens} tokens before it began to answer. "
            "Turn its reasoning off, or raise max_output_tokens and the worker's max_tokens",
        )


async def _regroup(
    pieces: AsyncGenerator[Piece], splitter: SentenceSplitter
) -> AsyncGenerator[Piece]:
    """Regroup an answer into sentences. The last sentence becomes the text of the `LastPiece`."""
    received = spoken = 0
    # Each piece's end in the text, and its tokens. They count for the sentence in which it ends.
    ends: deque[tuple[int, int]] = deque()
    async with aclosing(pieces):
        async for piece in pieces:
            if piece.text:
                received += len(piece.text)
                ends.append((received, piece.tokens))
            sentences = splitter.add(piece.text)
            if isinstance(piece, CallStart) or (piece is _PAUSE and splitter.seems_complete):
                sentences += splitter.flush()
            for sentence in sentences:
                spoken, tokens = spoken + len(sentence), 0
                while ends and ends[0][0] <= spoken:
                    tokens += ends.popleft()[1]
                yield Piece(sentence, tokens)
            if isinstance(piece, LastPiece):
                rest = splitter.rest if splitter.rest.strip() else ""
                yield replace(piece, text=rest, tokens=sum(tokens for _, tokens in ends))


def _not_delivered(
    generated: Sequence[FunctionCall], delivered: Sequence[FunctionCall]
) -> tuple[FunctionCall, ...]:
    """Return the calls that the caller still lacks.

    The model may reorder the calls or change their arguments, so a delivered call without an exact
    match replaces another call of the same tool. Otherwise the client could run a tool too often.
    """
    calls, unmatched = list(generated), list(delivered)
    for key in (_name_and_arguments, _name):
        for call in list(unmatched):
            if same := [other for other in calls if key(other) == key(call)]:
                calls.remove(same[0])
                unmatched.remove(call)
    # Some servers number their calls, so a reordered call can have a delivered id.
    taken = {call.call_id for call in delivered}
    return tuple(replace(call, call_id="") if call.call_id in taken else call for call in calls)


def _name(call: FunctionCall) -> object:
    return call.name


def _name_and_arguments(call: FunctionCall) -> object:
    try:
        return call.name, json.loads(call.arguments)
    except ValueError:
        return call.name, call.arguments
