"""The `conversation` workload: a GA client with an open microphone and default turn detection.

The caller speaks and types by the clock, whatever it has heard. So after a fault, a worker finds
whole turns waiting, and requests that arrive late or during another answer.
"""

import asyncio
import base64
from contextlib import suppress

from msgspec.structs import asdict

from stayline import StaylineError
from tests.chaos.caller import ANSWER_TIMEOUT, Caller, append
from tests.chaos.microphone import SENTENCE_MS, Microphone
from tests.support.wire import DELTA
from workers.adapters.script import TOOL, TOOL_EVERY, transcribe

_SESSION = {
    "type": "realtime",
    "tools": [{"type": "function", **asdict(TOOL)}],
    "audio": {"input": {"transcription": {"model": "script"}}},
}
_TURN_MS = 10_000
# These count from the start of a sentence. Its answer plays from about 3.5 s to about 8 s.
_BARGE_IN_MS, _TYPING_MS = (4000, 7000), 8400
_BARGE_IN_SHARE, _TYPING_SHARE, _OPERATOR_SHARE = 0.3, 0.7, 0.25


def is_collision(event):
    """Return whether the event refuses a `response.create` because a response is running."""
    return event.get("error", {}).get("code") == "conversation_already_has_active_response"


class ConversationCaller(Caller):
    model = "script"

    def __init__(self, world, name):
        super().__init__(world, name)
        self._microphone = Microphone(name)
        self._frame_ms = self._random.choice([20, 40, 100])
        self._sent_ms = self._detected_ms = self._responses = 0
        self._began = asyncio.get_running_loop().time()
        self._awaited = set()
        """The unfinished work: a turn of speech, a running response, and requests by their ids."""
        self._operator_ends_response = None
        if self._random.random() < _OPERATOR_SHARE:
            self._operator_ends_response = self._random.randint(1, 3)
        self._operator = None

    async def _connect(self, gateway, resume):
        # The gateway upgrades a GA connection only after it has opened or resumed the session.
        async with asyncio.timeout(ANSWER_TIMEOUT):
            return await self._world.http.ws_connect(
                f"{gateway.url}/v1/realtime", params={"model": self.model} | resume, autoping=False
            )

    def _as_recorded(self, text, event):
        """Replace an audio delta by its length and digest, so that a long run fits in memory."""
        if event["type"] != DELTA:
            return text
        return text.replace(event["delta"], transcribe(base64.b64decode(event["delta"])))

    def _is_end(self, event):
        return super()._is_end(event) or (event["type"] == "error" and not is_collision(event))

    async def _speak(self):
        self._add({"type": "session.update", "session": _SESSION})
        # Earlier messages change which turn is answered with tool calls.
        for _ in range(self._random.randrange(TOOL_EVERY)):
            self._type("Hello")
        try:
            last_start = await self._take_turns()
            while self._awaited or self._detected_ms < last_start + SENTENCE_MS // 2:
                await self._stream_until(self._sent_ms + 1)
            self._add({"type": "session.close"})
            await asyncio.Event().wait()
        finally:
            if self._operator is not None:
                self._operator.cancel()

    async def _take_turns(self):
        """Speak a few times, and return when the last sentence started."""
        for turns_left in reversed(range(self._random.randint(1, 4))):
            self._microphone.sentences.append(start := self._sent_ms)
            self._note("spoke", start_ms=start)
            await self._stream_until(start + _BARGE_IN_MS[0])
            if turns_left and self._random.random() < _BARGE_IN_SHARE:
                await self._stream_while_faults_last(start + self._random.randint(*_BARGE_IN_MS))
            elif turns_left:
                await self._stream_while_faults_last(start + _TYPING_MS)
                if self._random.random() < _TYPING_SHARE and not self._world.faults_done:
                    # The model reads the number as the length of its answer.
                    self._type(str(self._random.randint(100, 600)))
                    self._ask(output_modalities=["text"])
                await self._stream_while_faults_last(start + _TURN_MS)
            if self._world.faults_done:
                break
        return start

    async def _stream_while_faults_last(self, ms):
        while self._sent_ms < ms and not self._world.faults_done:
            await self._stream_until(self._sent_ms + 1)

    async def _stream_until(self, ms):
        while self._sent_ms < ms:
            end_ms = self._sent_ms + self._frame_ms
            await asyncio.sleep(self._began + end_ms / 1000 - asyncio.get_running_loop().time())
            audio = self._microphone.between(self._sent_ms, end_ms)
            self._add(append(base64.b64encode(audio).decode()), record=False)
            self._sent_ms = end_ms

    def _create(self, **item):
        item["id"] = f"created_{len(self._inputs)}"
        self._add({"type": "conversation.item.create", "item": item})

    def _type(self, text):
        self._create(type="message", role="user", content=[{"type": "input_text", "text": text}])

    def _ask(self, **response):
        self._awaited.add(id := f"request_{len(self._inputs)}")
        response["metadata"] = {"request": id}
        self._add({"type": "response.create", "event_id": id, "response": response})

    def _react(self, event):
        match event["type"]:
            case "input_audio_buffer.speech_started":
                self._awaited.add("speech")
            case "input_audio_buffer.speech_stopped":
                self._detected_ms = event["audio_end_ms"]
                self._awaited = self._awaited - {"speech"} | {"answer"}
            case "response.created":
                request = (event["response"].get("metadata") or {}).get("request")
                self._awaited = self._awaited - {"answer", request} | {"response"}
                self._responses += 1
                if self._responses == self._operator_ends_response:
                    self._operator = asyncio.create_task(self._end_as_operator())
            case "response.done":
                self._awaited.discard("response")
                self._follow_up(event["response"])
            case "error":
                self._awaited.discard(event["error"].get("event_id"))

    def _follow_up(self, response):
        """Run an answer's tools, and truncate a spoken answer that the caller interrupted."""
        if self._inputs[-1]["type"] == "session.close":
            return
        is_complete = response["status"] == "completed"
        for item in response["output"]:
            if item["type"] == "function_call":
                self._create(type="function_call_output", call_id=item["call_id"], output="Found")
            elif not is_complete and item["content"][0]["type"] == "output_audio":
                played = {"content_index": 0, "audio_end_ms": self._random.randint(0, 1000)}
                self._add({"type": "conversation.item.truncate", "item_id": item["id"], **played})
        if is_complete and any(item["type"] == "function_call" for item in response["output"]):
            self._ask(output_modalities=[self._random.choice(["audio", "text"])])

    async def _end_as_operator(self):
        """End the session in mid-answer. Redis then writes the closing events, not the worker."""
        await asyncio.sleep(self._random.uniform(0, 1.5))
        self._note("ended by operator")
        # The result is recorded even if the call ends first.
        await asyncio.shield(self._end_and_record())

    async def _end_and_record(self):
        with suppress(StaylineError):
            lease = await self._world.store.end(self._session_id, "operator_close")
            if lease.reason == "operator_close":
                self._note("operator's end was stored")
