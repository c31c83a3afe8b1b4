"""Turns a session's events and state into its commits, and decides which are checkpoints."""

import random
import secrets

import msgspec
from msgspec.structs import replace

from broker.logs.event_writer import CommitState
from broker.schema.log_messages import Checkpoint, Record
from broker.sessions.claim import Claim
from stayline import Capabilities, Usage, events
from workers.audio.vad import Scored
from workers.dialects.commands import Command
from workers.dialects.duplex import Duplex
from workers.dialects.ga import Ga
from workers.dialects.redaction import redacted_settings
from workers.dialects.responses import Ending, closing
from workers.dialogue.dialogue import Dialogue
from workers.session.backends import Backends
from workers.session.response_timer import ResponseTimer
from workers.session.transcript_writer import TranscriptWriter
from workers.state.checkpoint import Differ, Restored, encode
from workers.state.session_state import OpenResponse, State

# A takeover replays the appends since the last checkpoint. These limits bound that work.
_CHECKPOINT_COMMANDS = 64
_CHECKPOINT_BYTES = 256 * 1024
# Snapshots are rarer than checkpoints, because they cost far more than replaying appends.
_CHECKPOINTS_PER_SNAPSHOT = 4

_SESSION_ENDED = Ending("incomplete", "session_ended")
_NO_USAGE = Usage()
# Placeholders for a response's words and usage, which broker/lua/lib/finish.lua fills in.
_TRANSCRIPT, _TEXT = secrets.token_hex(), secrets.token_hex()
_USAGE = Usage(
    input_tokens=2**60 + secrets.randbits(59), output_tokens=2**62 + secrets.randbits(59)
)
_PLACEHOLDERS = {
    f'"{_TRANSCRIPT}"': "\1",
    f'"{_TEXT}"': "\2",
    f":{_USAGE.input_tokens}": ":\3",
    f":{_USAGE.output_tokens}": ":\4",
    f":{_USAGE.input_tokens + _USAGE.output_tokens}": ":\5",
}


def _staggered_interval() -> int:
    """Return a random interval, so that sessions that start together do not checkpoint in step."""
    return random.randint(1, _CHECKPOINT_COMMANDS)


class CommitBuilder:
    def __init__(self, claim: Claim, capabilities: Capabilities, stored: Restored | None) -> None:
        self._writer = claim.writer
        self._closing_key: object = ()
        self._differ = Differ(stored, claim.lease.commands_checkpointed)
        self._checkpoint_due = False
        self._commands = self._bytes = self._since_snapshot = self._unsaved_bytes = 0
        self._interval = _staggered_interval()
        kind = Ga if claim.lease.dialect == "ga" else Duplex
        self.dialect = kind(claim.session_id, claim.lease.model, capabilities, self._emit)
        state = stored.state if stored else State(settings=self.dialect.initial_settings())
        self.dialogue = Dialogue(state, self.dialect, claim.lease.commands_checkpointed)
        self.timer = self.dialect.timer = ResponseTimer(state, claim.lease)
        self.backends = Backends(self.dialogue, self.dialect, claim.writer, self.checkpoint_soon)
        self._transcript = (
            TranscriptWriter(self.dialogue) if claim.lease.transcript_ttl_ms else None
        )
        self._has_webhooks = claim.lease.webhooks
        claim.writer.commit_state = self._commit_state
        self.dialogue.turn_taking.on_change = self.checkpoint_soon

    def apply(self, command: Command, scored: Scored) -> bool:
        """Apply a command, and return whether a snapshot is due."""
        if command.backend is None or self.backends.admit(command.backend, command):
            self.dialogue.apply(command, scored)
        if command.backend is None and isinstance(command.event, events.InputAppend):
            return self.count_append(command.size)
        self._unsaved_bytes += command.size
        # A client is waiting for the reply.
        self._writer.commit_now()
        return self._start_checkpoint(with_snapshot=True)

    def count_append(self, size: int) -> bool:
        """Count an append that has been applied, and return whether a snapshot is due."""
        self._commands += 1
        self._bytes += size
        self._unsaved_bytes += size
        if self._commands < self._interval and self._bytes < _CHECKPOINT_BYTES:
            return False
        return self._start_checkpoint(with_snapshot=self._bytes >= _CHECKPOINT_BYTES)

    def _start_checkpoint(self, *, with_snapshot: bool) -> bool:
        self._commands = self._bytes = 0
        if with_snapshot:
            self._interval, self._since_snapshot = _staggered_interval(), 0
        else:
            self._interval = _CHECKPOINT_COMMANDS
            self._since_snapshot = (self._since_snapshot + 1) % _CHECKPOINTS_PER_SNAPSHOT
        self.checkpoint_soon()
        return self._since_snapshot == 0

    def checkpoint_soon(self) -> None:
        self._checkpoint_due = True
        self._writer.commit_soon(self._unsaved_bytes >= _CHECKPOINT_BYTES)

    def _emit(self, event: events.ServerEvent) -> None:
        # Every event that a client sees must survive a takeover. Audio needs only the position.
        if type(event) is events.AudioDelta:
            if self.backends.want_audio:
                self.backends.emit_audio(event)
            return self._writer.emit_audio(event)
        self._writer.emit(event)
        self._checkpoint_due = True

    def _commit_state(self) -> CommitState:
        state, checkpoint, record = self.dialogue.state, None, None
        if self._checkpoint_due:
            lines = self._transcript.changes() if self._transcript else None
            checkpoint = self._checkpoint()
            if lines:
                record = Record(transcript=lines, starts=self._has_webhooks and "metadata" in lines)
        # During a takeover's replay, the turn's total is behind the stored one.
        heard = state.turn.heard_seconds + state.turn.item_seconds
        state.position.heard_seconds = max(heard, state.position.heard_seconds)
        usage = state.turn.response.usage if state.turn.response else _NO_USAGE
        state.position.input_tokens = usage.input_tokens
        state.position.output_tokens = usage.output_tokens
        progress = msgspec.json.encode(state.position)
        return CommitState(self.dialogue.applied, progress, checkpoint, record)

    def _checkpoint(self) -> Checkpoint:
        self._checkpoint_due, self._unsaved_bytes = False, 0
        dialogue, state = self.dialogue, self.dialogue.state
        in_parts = self._writer.layout_version > 1
        checkpoint = self._differ.since_last(
            state, dialogue.applied, dialogue.needed_input(), words_in_parts=in_parts
        )
        dialogue.conversation.deleted_unsaved.clear()
        if "settings" in checkpoint.changed:
            checkpoint.session = encode(self.dialect.session(state.settings))
            if state.turn.restricted:
                shown = redacted_settings(state.settings)
                checkpoint.caller_session = encode(self.dialect.session(shown))
        if (session := self.backends.changed_session()) is not None:
            checkpoint.changed["backend_session"] = encode(session)
        response = state.turn.response
        shape = response and (response.id, len(response.contents), len(response.calls))
        key = (shape, *state.parallel)
        if key != self._closing_key or not in_parts:
            self._closing_key = key if in_parts else ()
            checkpoint.changed["closing_events"] = self._closing_events(response, in_parts)
        return checkpoint

    def _closing_events(self, response: OpenResponse | None, words_in_parts: bool) -> str:
        """Return the events to append if the session ends now, one on each line."""
        state = self.dialogue.state
        running = [each.response for each in state.parallel.values() if not state.turn.restricted]
        if response is not None and words_in_parts:
            running.append(replace(response, transcript=_TRANSCRIPT, text=_TEXT, usage=_USAGE))
        elif response is not None:
            running.append(response)
        all_events = (event for one in running for event in closing(one, _SESSION_ENDED))
        last_events = list(self.dialect.for_caller(all_events))
        for index, event in enumerate(last_events):
            event.event_id = f"evt_end_{index}"
        lines = "\n".join(map(encode, last_events))
        for placeholder, byte in _PLACEHOLDERS.items():
            lines = lines.replace(placeholder, byte)
        return lines
