"""Sends a session's audio to a provider, and learns from the provider's marks what was played."""

import time
from collections import deque
from contextlib import suppress

import msgspec

from broker import Attachment
from gateway.phone.providers import MU_LAW, Provider
from gateway.session.playback import Playback
from gateway.websocket.socket import Socket, to_frame

# Telnyx takes no shorter piece of audio than `_FRAME`.
_FRAME, _BYTES_PER_MARK = MU_LAW.byte_count(0.02), MU_LAW.byte_count(0.1)
_MAX_UNPLAYED = MU_LAW.byte_count(2)
_SILENCE = b"\xff"
# Audio counts as played this many seconds after it was due, even if its mark never returns. The
# first value applies until a mark has returned, so that a stream without marks has no gaps.
_FIRST_MARK_TIMEOUT, _MARK_TIMEOUT = 1.0, 10.0


class Line:
    def __init__(self, socket: Socket, provider: Provider, attachment: Attachment) -> None:
        self.playback = Playback(attachment, MU_LAW, lambda *_: self.clear())
        self._socket = socket
        self._provider = provider
        self._mark_timeout = _FIRST_MARK_TIMEOUT
        self._marks: deque[tuple[int, float]] = deque()
        """Each outstanding mark's position, and the time at which it should return."""

    def clear(self) -> None:
        self._marks.clear()
        self._send(self._provider.clear())

    def on_mark(self, name: str) -> None:
        self._mark_timeout = _MARK_TIMEOUT
        # After a clear, providers also return the marks of unplayed audio. Playback ignores those.
        with suppress(ValueError):
            self.playback.mark_played(int(name))
        self.fill()

    def check_marks(self) -> None:
        overdue = time.monotonic() - self._mark_timeout
        while self._marks and self._marks[0][1] < overdue:
            self.playback.mark_played(self._marks.popleft()[0])
        self.fill()

    def fill(self) -> None:
        """Send audio until the provider has enough, and store the playback position."""
        playback, marks = self.playback, self._marks
        while marks and marks[0][0] <= playback.played:
            marks.popleft()
        while (
            playback.unsent >= (_FRAME if playback.running else 1)
            and playback.sent - playback.played < _MAX_UNPLAYED
            and not self._socket.is_congested
        ):
            size = min(playback.unsent // _FRAME * _FRAME, _BYTES_PER_MARK) or _FRAME
            audio = playback.take(size).ljust(size, _SILENCE)
            starts_at = max(marks[-1][1] if marks else 0, time.monotonic())
            marks.append((playback.sent, starts_at + MU_LAW.seconds(size)))
            self._send(self._provider.media(audio), self._provider.mark(str(playback.sent)))
        playback.store()

    def _send(self, *messages: object) -> None:
        self._socket.write_frames(b"".join(to_frame(msgspec.json.encode(m)) for m in messages))
