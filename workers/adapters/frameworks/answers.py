"""Turns a bot's output into responses, one for each answer.

Audio is sent in real time, because both frameworks take their own playback as what was heard.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from stayline import (
    Audio,
    AudioFormat,
    Chunk,
    ResponseContext,
    Session,
    StaylineError,
    Text,
    Usage,
)
from workers.adapters.frameworks.reports import Reports

OWN_REQUEST = ""
"""The `text` of a response that was requested for the bot's output, and not by a client."""

# How far the audio runs ahead of real time, to fill the client's jitter buffer.
_LEAD_SECONDS = 0.2
_HEARTBEAT_SECONDS = 1.0
_FIRST_OUTPUT_TIMEOUT = 30.0


@dataclass(eq=False)
class Answer:
    chunks: deque[Chunk] = field(default_factory=deque)
    text: str = ""
    has_output: bool = False
    is_spoken: bool = False
    is_complete: bool = False
    error: StaylineError | None = None
    requested_at: float = 0
    response: ResponseContext | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    started: asyncio.Event = field(default_factory=asyncio.Event)


class Answers:
    def __init__(self, session: Session, reports: Reports) -> None:
        self.format = AudioFormat()
        self.waiting: deque[Answer] = deque()
        """The answers that have not been sent in full, oldest first."""
        self.last_item_id = ""
        self.is_muted = False
        self.has_waiting_response = False
        """Whether a client's response is about to take the next answer."""
        self._session = session
        self._reports = reports
        self._current: Answer | None = None
        self._usage: list[Usage] = []
        self._playback_ends_at = 0.0

    # What the bot reports

    @property
    def has_output(self) -> bool:
        return self._current is not None and self._current.has_output

    def write(self, text: str, *, is_spoken: bool, is_new_word: bool = False) -> None:
        """Add text to the current answer. With `is_new_word`, a space separates it if needed."""
        if self.is_muted or not (text if self.has_output else text.strip()):
            return
        answer = self._open()
        if not answer.text:
            text = text.lstrip()
        elif is_new_word and not (answer.text[-1].isspace() or text[0].isspace()):
            text = f" {text}"
        answer.text += text
        answer.is_spoken |= is_spoken
        self._add(answer, Audio(b"", self.format, text) if answer.is_spoken else Text(text))

    async def play(self, data: bytes) -> None:
        """Add audio to the current answer, and wait until more is due."""
        if not self.is_muted:
            answer = self._open()
            answer.is_spoken = True
            self._add(answer, Audio(data, self.format))
            await answer.started.wait()
            if answer.response is None or "audio" not in answer.response.modalities:
                return await asyncio.sleep(0)
        await self.wait_as_if_playing(data)

    async def wait_as_if_playing(self, data: bytes) -> None:
        now = time.monotonic()
        self._playback_ends_at = max(self._playback_ends_at, now) + self.format.seconds(len(data))
        await asyncio.sleep(self._playback_ends_at - now - _LEAD_SECONDS)

    def count(self, usage: Usage) -> None:
        """Add tokens to the running response, or else to the next one."""
        self._usage.append(usage)

    def end(self) -> None:
        if self._current is not None:
            self._current.is_complete = True
            self._current.changed.set()
            self._current = None

    def fail(self) -> None:
        """Fail the current answer. The framework logs the cause, which is not for the caller."""
        if not self.is_muted:
            self._open().error = StaylineError("engine_error", "The bot's model failed")
            self.end()

    def interrupt(self) -> None:
        answer, self._current, self._playback_ends_at = self._current, None, 0
        if answer is not None and answer.response is None:
            self._drop(answer)
        elif answer is not None:
            self._reports.add(lambda: self._cancel(answer))

    def _cancel(self, answer: Answer) -> None:
        if answer in self.waiting:
            self._drop(answer)
            self._session.cancel_response()

    def _open(self) -> Answer:
        if self._current is None:
            self._current = Answer()
            self.waiting.append(self._current)
            self._reports.save()
        return self._current

    def _add(self, answer: Answer, chunk: Chunk) -> None:
        answer.has_output = True
        answer.chunks.append(chunk)
        answer.changed.set()

    def _drop(self, answer: Answer) -> None:
        self.waiting.remove(answer)
        answer.started.set()
        if self._current is answer:
            self._current = None

    # Responses

    def request_response(self) -> None:
        """Ask for the oldest answer's response, again if a client cancelled it before it ran."""
        answer, now = self.waiting[0] if self.waiting else None, time.monotonic()
        if answer is None or answer.response is not None or self.has_waiting_response:
            return
        if now > answer.requested_at + _HEARTBEAT_SECONDS:
            answer.requested_at = now
            self._session.create_response(text=OWN_REQUEST)

    def assign(self, response: ResponseContext) -> Answer:
        """Give the oldest answer to a response. If there is none, give it the bot's next answer."""
        answer = self.waiting[0] if self.waiting else self._open()
        answer.response, self.last_item_id = response, response.item_id
        answer.started.set()
        return answer

    def is_sending(self, response_id: str) -> bool:
        response = self.waiting[0].response if self.waiting else None
        return response is not None and response.response_id == response_id

    def drop_all(self) -> None:
        self._playback_ends_at = 0
        while self.waiting:
            self._drop(self.waiting[0])

    async def chunks(self, answer: Answer) -> AsyncIterator[Chunk]:
        deadline = time.monotonic() + _FIRST_OUTPUT_TIMEOUT
        while True:
            answer.changed.clear()
            while answer.chunks or self._usage:
                yield self._usage.pop() if self._usage else answer.chunks.popleft()
            if not answer.has_output and time.monotonic() > deadline:
                answer.error = StaylineError("engine_error", "The bot gave no answer")
            if answer.is_complete or answer.error:
                break
            try:
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    await answer.changed.wait()
            except TimeoutError:
                yield Text("")
        self._drop(answer)
        if answer.error is not None:
            raise answer.error
