"""Applies one session's commands in order. It never waits for a response."""

import asyncio
import time
from typing import NamedTuple

from broker.schema.backends import Waiting
from broker.schema.entries import Decoded, LoggedAppend
from broker.sessions.claim import Claim
from stayline import Adapter
from workers.audio.end_of_turn import SECONDS_JUDGED, EndOfTurn
from workers.audio.vad import Detector, Scored, Scorer
from workers.dialects.commands import Interruption
from workers.dialects.responses import Ending
from workers.metrics import TAKEOVERS
from workers.pools.call_pools import CallPools
from workers.session.adapter_session import AdapterSession
from workers.session.caches import receive_cache
from workers.session.commit_builder import CommitBuilder
from workers.session.hooks import overrides
from workers.session.inbox import LARGE_COMMAND, Inbox
from workers.session.responder import MAX_UNACKNOWLEDGED, Responder
from workers.session.side_jobs import SideJobs
from workers.session.watchdog import Watchdog

# Higher than a response's limit, so that a client that has stopped reading can still interrupt.
_MAX_UNACKNOWLEDGED = MAX_UNACKNOWLEDGED + 2**20
_ITERATIONS_PER_YIELD = 32
# A session scores about this much audio for speech before it lets other sessions run.
# A longer append is scored in a thread.
_MAX_INLINE_SECONDS = 0.5
# The fast path takes frames of up to 170 ms, in PCM16 at 24 kHz.
_MAX_FAST_BYTES = 2**13
# Before a large command, the session pauses for about as long as the command can take to apply.
# Other sessions' frames need several iterations of the event loop to get through.
_PAUSE_PER_BYTE = 5e-8
# A small command can have a large reply, such as an update of a session that has large tools.
# The session's next command then waits, because a reply costs far more to encode and store.
_PAUSE_PER_REPLY_BYTE, _MAX_PAUSE = 4e-7, 0.25
_WAIT_FOR_SETTINGS = 0.5


class TurnModels(NamedTuple):
    """The models for turn detection, which all of a worker's sessions share."""

    detector: Detector
    end_of_turn: EndOfTurn


class CommandLoop:
    def __init__(
        self,
        adapter: Adapter,
        watchdog: Watchdog,
        claim: Claim,
        commits: CommitBuilder,
        inbox: Inbox,
        models: TurnModels,
        pools: CallPools,
    ) -> None:
        self.dialogue = commits.dialogue
        session = AdapterSession(adapter, watchdog, commits, claim, self._wake, pools)
        self.session = session
        self.responder = Responder(
            adapter, watchdog, claim, self.dialogue, session, inbox, commits.timer
        )
        self.side_jobs = SideJobs(adapter, watchdog, claim, self.dialogue, self.session, self._wake)
        self.takes_snapshots = overrides(adapter, "snapshot")
        self.responder.ends_after_snapshot = self.takes_snapshots
        self._adapter = adapter
        self._watchdog = watchdog
        self._claim = claim
        self.commits = commits
        self._inbox = inbox
        self._models = models
        self._scorer = Scorer(models.detector)
        self._is_proactive = adapter.capabilities.proactive
        self._scored: dict[int, Scored] = {}
        """The scores of appends that have not been applied yet, by command number."""
        self._inline_seconds = 0.0
        self.has_started = self._stopping = False
        self._snapshot_due = False
        self._paused_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._response_at_snapshot = self.dialogue.state.turn.response
        self._settings_due_at = time.monotonic() + _WAIT_FOR_SETTINGS
        inbox.on_interruption = self._interrupt_early
        session.snapshots_in = asyncio.current_task() if self.takes_snapshots else None

    def stop(self) -> None:
        self._stopping = True
        self._inbox.close()
        self._claim.backends.stop()
        self.session.on_stop()
        if self._timer is not None:
            self._timer.cancel()

    def _wake(self) -> None:
        self.responder.stop_if_ended()
        self._inbox.wake()

    async def run(self, replay_through: int) -> str | None:
        """Return the reason when a close or a hang-up takes effect, or `None` after `stop`."""
        await self._start(replay_through)
        self._inbox.try_append, self._inbox.should_hold = self._try_append, self._score_in_batch
        self._claim.backends.listen(self._on_backends, self.commits.backends.applied)
        turn = self.dialogue.state.turn
        while not self._stopping:
            for _ in range(_ITERATIONS_PER_YIELD):
                if self.dialogue.conversation.unjoined:
                    await self.session.join_speech()
                self.responder.sync()
                self.side_jobs.sync()
                await self.session.notify_changes()
                if self._stopping:
                    break
                if self.responder.has_returned:
                    await self.session.take_snapshot("checkpoint")
                    self.responder.finish_if_returned()
                    self._response_at_snapshot = turn.response
                elif self.session.snapshot_requests:
                    requests = self.session.snapshot_requests[:]
                    await self.session.take_snapshot("checkpoint")
                    self.session.answer_snapshot_requests(requests)
                elif self.dialogue.turn_taking.has_pause_to_judge:
                    await self._judge_pause()
                elif (undecided := self.dialogue.next_undecided()) is not None:
                    if self.dialogue.skip_if_wordless():
                        continue
                    respond = await self.session.should_respond(undecided)
                    # If this loop is stopping, the next worker asks the adapter again.
                    if not (self._stopping or turn.hang_up):
                        self.dialogue.decide(undecided, respond=respond)
                        self.responder.stop_if_ended()
                elif turn.closing and turn.response is None and not self.side_jobs:
                    return turn.closing
                elif turn.requests and self._may_start_request():
                    self.dialogue.actions.start_request()
                elif turn.hang_up and self._may_hang_up():
                    return turn.hang_up.reason
                elif self.takes_snapshots and self._needs_snapshot():
                    await self.session.take_snapshot("checkpoint")
                else:
                    self._prepare_turn_end()
                    await self._next_command()
            # Yield, so that a backlog of commands cannot starve other sessions.
            await asyncio.sleep(0)
        # A drain's snapshot counts as having all the input that was applied.
        await self.session.notify_changes()
        return None

    def _on_backends(self, waiting: Waiting) -> None:
        self.commits.backends.update(waiting)
        self._inbox.deliver_from_backends(waiting.commands)

    def _may_start_request(self) -> bool:
        # A GA client chooses its audio format only after the session has opened.
        is_unconfigured = self.dialogue.applied == 1 and self._claim.lease.dialect == "ga"
        if is_unconfigured and self._wake_in(self._settings_due_at - time.monotonic()):
            return False
        return self.dialogue.actions.may_start_request

    def _may_hang_up(self) -> bool:
        wait = self.dialogue.actions.seconds_until_hang_up(is_busy=bool(self.side_jobs))
        return not self._wake_in(wait)

    def _prepare_turn_end(self) -> None:
        turn_taking = self.dialogue.turn_taking
        if (detection := turn_taking.detection) and detection.eagerness:
            self._models.end_of_turn.start_loading()
        self._wake_in(turn_taking.seconds_to_wait_for_digits())

    def _wake_in(self, seconds: float) -> bool:
        """Wake the loop after this time. Returns false if the time has already passed."""
        if seconds > 0:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(seconds, self._inbox.wake)
        return seconds > 0

    async def _start(self, replay_through: int) -> None:
        if self.dialogue.applied == 0:
            # The first command holds the settings, which `on_open` should see.
            await self._apply_next()
        await self.session.open_or_restore()
        if self._claim.fence.number > 1 and overrides(self._adapter, "import_cache"):
            await receive_cache(self._adapter, self.session, self._claim.cache, self._watchdog)
        self.session.is_replaying = self._claim.fence.number > 1
        await self.session.notify_changes()
        # Only appends are replayed. The previous worker has already committed their effects.
        self.dialogue.turn_taking.deciding = False
        while self.dialogue.applied < replay_through:
            await self._apply_next()
            await self.session.notify_changes()
        self.dialogue.turn_taking.deciding = True
        self.session.is_replaying = False
        # A commit in this term shows that restoring the session did not crash the worker.
        self._claim.writer.commit_soon()
        self.has_started, outcome = True, "restored"
        if self.dialogue.state.turn.response and not self._adapter.capabilities.continues_responses:
            self.dialogue.output.finish(Ending("incomplete", "worker_lost"))
            outcome = "response_cut"
        if self._claim.fence.number > 1:
            TAKEOVERS.labels(outcome).inc()

    async def _judge_pause(self) -> None:
        """Ask the end-of-turn model. Later input waits, so the result depends only on the audio."""
        dialogue, detection = self.dialogue, self.dialogue.turn_taking.detection
        assert detection is not None
        assert detection.eagerness is not None
        speech, pause_ms = (
            dialogue.input_buffer.last_seconds(SECONDS_JUDGED),
            dialogue.state.turn.run_ms,
        )
        needed = await self._models.end_of_turn.silence_needed(
            speech, pause_ms, detection.eagerness
        )
        if not self._stopping:
            dialogue.turn_taking.judge_pause(needed)

    async def _apply_next(self) -> None:
        while not self._inbox:
            await self._inbox.wait()
        await self._score_next()
        if self._inbox:
            self._apply_scored()

    def _apply_scored(self) -> bool:
        command = self._inbox.take()
        scored = () if command.backend else self._scored.pop(command.number, ())
        return self.commits.apply(command, scored)

    async def _score_next(self) -> None:
        """Score the next command for speech, if it is an append that has no scores yet."""
        command, score = self._inbox.peek(), self._scorer.score
        if command.backend or command.number in self._scored:
            return
        if (audio := self.dialogue.audio_to_score(command.event)) is None:
            return
        if audio.seconds > _MAX_INLINE_SECONDS:
            self._scored[command.number] = await asyncio.to_thread(score, audio)
            return
        self._scored[command.number] = score(audio)
        self._inline_seconds += audio.seconds
        if self._inline_seconds > _MAX_INLINE_SECONDS:
            self._inline_seconds = 0
            await asyncio.sleep(0)

    def _score_in_batch(self, first: int, entries: list[Decoded]) -> bool:
        """Add new frames to the detector's next batch. Returns whether they must wait for it."""
        if self.dialogue.turn_taking.detection is None:
            return False
        seconds = 0.0
        for number, entry in enumerate(entries, first):
            audio = self.dialogue.audio_to_score(entry) if type(entry) is LoggedAppend else None
            if audio is None or (seconds := seconds + audio.seconds) > _MAX_INLINE_SECONDS:
                break
            self._scored[number] = self._scorer.cut(audio)
        if self._scorer.windows:
            self._models.detector.score_soon(self._scorer, self._inbox.release, self._claim.fail)
        return bool(self._scorer.windows)

    async def _next_command(self) -> None:
        """Apply one command, or wait for something to change."""
        if not self._inbox or self.dialogue.input_buffer.live_is_full:
            return await self._inbox.wait()
        if (pause := self._paused_until - time.monotonic()) > 0:
            return await asyncio.sleep(pause)
        if self.dialogue.turn_taking.detection:
            await self._score_next()
        if self._inbox and (size := self._inbox.peek().size) > LARGE_COMMAND:
            await asyncio.sleep(size * _PAUSE_PER_BYTE)
        if self._claim.writer.lacks_room(_MAX_UNACKNOWLEDGED):
            await self._claim.wait_for_room(_MAX_UNACKNOWLEDGED)
        # A response may have ended during an await, leaving work that precedes this command.
        if (
            self._inbox
            and self.dialogue.next_undecided() is None
            and not self.responder.has_returned
        ):
            before = self._claim.writer.backlog
            self._snapshot_due |= self._apply_scored()
            if (size := self._claim.writer.backlog - before) > LARGE_COMMAND:
                pause = min(size * _PAUSE_PER_REPLY_BYTE, _MAX_PAUSE)
                self._paused_until = time.monotonic() + pause
            self.responder.stop_if_ended()

    def _try_append(self, number: int, event: LoggedAppend) -> bool:
        """The fast path: try to apply a frame of audio without waking the loop's task."""
        dialogue, writer = self.dialogue, self._claim.writer
        if (
            len(event.audio) > _MAX_FAST_BYTES
            or dialogue.input_buffer.live_is_full
            or writer.lacks_room(_MAX_UNACKNOWLEDGED)
        ):
            return False
        if dialogue.turn_taking.detection and number not in self._scored:
            return False
        buffer, turn, next_event = dialogue.input_buffer, dialogue.state.turn, writer.next_number
        scored = self._scored.pop(number, ())
        dialogue.append_frame(number, event, scored)
        if self.commits.count_append(len(event.audio)) and self.takes_snapshots:
            self._snapshot_due = True
            self._inbox.wake()
        if writer.next_number != next_event or (scored and dialogue.turn_taking.needs_attention):
            # The caller has started, paused or stopped speaking, or the frame was rejected.
            self._wake()
        elif buffer.pending_input and not self.session.notify_input_now():
            self._inbox.wake()
        if self._is_proactive:
            if turn.response is None:
                self._inbox.wake()
            else:
                self.responder.on_input()
        return True

    def _needs_snapshot(self) -> bool:
        response = self.dialogue.state.turn.response
        changed = self._snapshot_due or response is not self._response_at_snapshot
        self._snapshot_due, self._response_at_snapshot = False, response
        return changed

    def _interrupt_early(self, number: int, event: Interruption) -> None:
        response = self.dialogue.state.turn.response
        self.dialogue.interrupt_early(number, event)
        if self.dialogue.state.turn.response is not response:
            self._wake()
