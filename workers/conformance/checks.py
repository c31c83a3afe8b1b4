"""The checks of `stayline check-adapter`. Each returns a summary, or raises `Failed`."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import NamedTuple

from stayline import (
    Adapter,
    Audio,
    CacheContext,
    Chunk,
    InterruptContext,
    LoadContext,
    Progress,
    RestoreContext,
    SnapshotContext,
    Usage,
)
from workers.conformance.simulated_session import SimulatedSession, has_output, progress_of
from workers.loader import load
from workers.session.adapter_session import SNAPSHOT_CAPS, Purpose
from workers.session.caches import MAX_CACHE_SIZE
from workers.session.hooks import overrides
from workers.session.responder import CANCEL_TIMEOUT
from workers.user_code import describe

_TICK = 0.01
_MAX_STALL = 0.5
# How long to wait for an action from a task that `on_open` has started.
_ACTION_DELAY = 0.1

_Condition = Callable[[Sequence[Chunk]], bool]


class Failed(Exception):
    pass


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str


class Checks:
    """Runs every check against one adapter. `speech` is the simulated caller's audio."""

    def __init__(
        self, build: Callable[[], Adapter], context: LoadContext, speech: Audio, timeout: float
    ) -> None:
        self._adapter = self._successor = build()
        # Restore on a second instance, to catch a snapshot that needs the first instance's memory.
        if overrides(self._adapter, "snapshot"):
            self._successor = build()
        self._context = context
        self._speech = speech
        self._timeout = timeout
        self._longest_stall = 0.0

    async def run(self) -> AsyncIterator[Finding]:
        for adapter in {self._adapter, self._successor}:
            await load(adapter, self._context)
        yield Finding("load", True, "loaded")
        if self._adapter.capabilities.detects_turns:
            detail = "not checked, because the adapter detects turns: call it with `stayline dev`"
            yield Finding("calls", True, detail)
            return
        watching = asyncio.create_task(self._watch_loop())
        checks = (self.respond, self.cancel, self.snapshot, self.takeover, self.actions, self.close)
        for check in checks:
            yield await self._run_check(check)
        watching.cancel()
        yield await self._run_check(self.event_loop)
        # Check `sleep` last. It may block the event loop, because no session is open at that time.
        yield await self._run_check(self.sleep)

    async def _run_check(self, check: Callable[[], Awaitable[str]]) -> Finding:
        name, task = check.__name__.replace("_", " "), asyncio.ensure_future(check())
        await asyncio.wait([task], timeout=self._timeout)
        if not task.done():
            task.cancel()
            return Finding(name, False, f"did not finish within {self._timeout:g} s")
        try:
            return Finding(name, True, task.result())
        except Failed as failure:
            return Finding(name, False, str(failure))
        except (Exception, asyncio.CancelledError) as error:
            return Finding(name, False, describe(error))

    async def _watch_loop(self) -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(_TICK)
            self._longest_stall = max(self._longest_stall, time.monotonic() - before - _TICK)

    async def _open_with_turn(self) -> SimulatedSession:
        session = SimulatedSession(self._adapter, self._speech)
        await session.open()
        await session.say()
        return session

    async def _full_answer(self, session: SimulatedSession | None = None) -> list[Chunk]:
        session, chunks = session or await self._open_with_turn(), list[Chunk]()
        await session.answer(chunks)
        await session.close()
        return chunks

    async def respond(self) -> str:
        answers = await asyncio.gather(self._full_answer(), self._full_answer())
        if not all(map(has_output, answers)):
            raise Failed("a response had neither audio nor text")
        return "answered two sessions at once"

    async def cancel(self) -> str:
        times = [await self._cancel_once(after_output=after) for after in (False, True)]
        if not (stops := [took for took in times if took is not None]):
            return "the responses finished before they could be cancelled"
        return f"stopped within {max(stops) * 1000:.0f} ms, and answered the next turn"

    async def _cancel_once(self, *, after_output: bool) -> float | None:
        session, chunks = await self._open_with_turn(), list[Chunk]()
        answering = asyncio.create_task(session.answer(chunks))
        await asyncio.sleep(_TICK)
        while after_output and not answering.done() and not has_output(chunks):
            await asyncio.sleep(_TICK)
        if answering.done():
            answering.result()
            await session.close()
            return None
        answering.cancel()
        cancelled_at, count = time.monotonic(), len(chunks)
        interruption = InterruptContext(
            session=session,
            response_id=session.response_id,
            request_id=session.request_id,
            reason="barge_in",
        )
        await self._adapter.on_interrupt(interruption)
        await asyncio.wait([answering], timeout=CANCEL_TIMEOUT)
        took = time.monotonic() - cancelled_at
        if took >= CANCEL_TIMEOUT or len(chunks) > count:
            raise Failed("respond continued after it was cancelled: let CancelledError propagate")
        if not answering.cancelled():
            answering.result()
        await session.say()
        await self._full_answer(session)
        return took

    async def snapshot(self) -> str:
        if not overrides(self._adapter, "snapshot"):
            return "the adapter takes no snapshots"
        unmoved = [await self._second_answer(None) for _ in range(2)]
        for purpose in SNAPSHOT_CAPS:
            stable = _compare(await self._second_answer(purpose), unmoved, "a restored session")
        return f"a restored session {_describe_match(stable)}"

    async def _second_answer(self, moved_for: Purpose | None) -> list[Chunk]:
        session = await self._open_with_turn()
        await session.answer([])
        await session.say()
        if moved_for is not None:
            snapshot = await self._snapshot(session, moved_for)
            session = await self._move(session, snapshot, None, drained=moved_for == "drain")
        return await self._full_answer(session)

    async def _snapshot(self, session: SimulatedSession, purpose: Purpose) -> bytes | None:
        cap = SNAPSHOT_CAPS[purpose]
        context = SnapshotContext(session=session, purpose=purpose, max_bytes=cap)
        data = await self._adapter.snapshot(context)
        if data is None:
            return None
        if not isinstance(data, bytes):
            raise Failed(f"snapshot returned {type(data).__name__}, not bytes or None")
        if len(data) > cap:
            raise Failed(f"a {purpose} snapshot has {len(data)} bytes; the limit is {cap}")
        if not overrides(self._adapter, "restore"):
            raise Failed("the adapter takes snapshots but has no restore")
        return data

    async def _move(
        self,
        session: SimulatedSession,
        snapshot: bytes | None,
        progress: Progress | None,
        *,
        drained: bool,
    ) -> SimulatedSession:
        successor = session.moved(self._successor)
        cache = await self._cache(session) if drained else []
        await session.close("moved")
        if snapshot is None:
            await successor.open()
        else:
            context = RestoreContext(session=successor, snapshot=snapshot, progress=progress)
            await self._successor.restore(context)
        if cache:
            await self._successor.import_cache(CacheContext(session=successor, parts=_each(cache)))
        return successor

    async def _cache(self, session: SimulatedSession) -> list[bytes]:
        if not overrides(self._adapter, "export_cache"):
            return []
        context = SnapshotContext(session=session, purpose="drain", max_bytes=MAX_CACHE_SIZE)
        parts = [part async for part in self._adapter.export_cache(context)]
        if not all(isinstance(part, bytes) for part in parts):
            raise Failed("export_cache must yield bytes")
        if parts and not overrides(self._adapter, "import_cache"):
            raise Failed("the adapter exports a cache but has no import_cache")
        return parts

    async def takeover(self) -> str:
        if not self._adapter.capabilities.continues_responses:
            successor, _ = await self._move_when(has_output)
            await successor.say()
            await self._full_answer(successor)
            return "a moved response ends incomplete, and the next turn works"
        moved = await self._moved_answer(has_output)
        unmoved = [await self._full_answer() for _ in range(2)]
        stable = _compare(moved, unmoved, "a moved response")
        if "tool calls" in stable:
            after_call = await self._moved_answer(lambda chunks: bool(progress_of(chunks).calls))
            _compare(after_call, unmoved, "a response that moved after its first tool call")
        usage_note = await self._check_usage(moved, unmoved) if stable else ""
        return f"a moved response {_describe_match(stable)}{usage_note}"

    async def _move_when(self, until: _Condition) -> tuple[SimulatedSession, list[Chunk]]:
        session, chunks = await self._open_with_turn(), list[Chunk]()
        await session.answer(chunks, only_begin=True, until=until)
        snapshot = await self._snapshot(session, "drain")
        return await self._move(session, snapshot, progress_of(chunks), drained=True), chunks

    async def _moved_answer(self, until: _Condition) -> list[Chunk]:
        successor, chunks = await self._move_when(until)
        await successor.answer(chunks, progress_of(chunks))
        await successor.close()
        return chunks

    async def _check_usage(self, moved: list[Chunk], unmoved: list[list[Chunk]]) -> str:
        """Check the token counts, if they are the same in every run. Return a note on them."""
        usage, wanted, again = (progress_of(chunks).usage for chunks in (moved, *unmoved))
        if wanted != again or wanted == Usage():
            return ""
        if usage.output_tokens != wanted.output_tokens and _counts_after_output(unmoved[0]):
            later = await self._moved_answer(lambda chunks: has_output(chunks[:-1]))
            usage = progress_of(later).usage
        if usage.output_tokens != wanted.output_tokens:
            raise Failed(
                f"a moved response reports {usage.output_tokens} output tokens instead of "
                f"{wanted.output_tokens}: yield a Usage with each chunk of output"
            )
        if usage.input_tokens != wanted.input_tokens:
            # This is no failure, because the model may really have read its prompt twice.
            return f", but {usage.input_tokens} input tokens instead of {wanted.input_tokens}"
        return ", and the same usage"

    async def actions(self) -> str:
        session = SimulatedSession(self._adapter, self._speech)
        await session.open()
        await asyncio.sleep(_ACTION_DELAY)
        if not (session.requests or session.added):
            await session.close()
            return "the adapter does not act when a session opens"
        snapshot = await self._snapshot(session, "checkpoint")
        for request in session.requests[:]:
            await session.answer(chunks := list[Chunk](), request=request)
            if not has_output(chunks):
                raise Failed("a response that the adapter asked for had no output")
        successor = await self._move(session, snapshot, None, drained=False)
        await asyncio.sleep(_ACTION_DELAY)
        await successor.close()
        if successor.requests:
            raise Failed("a takeover repeats a response: pass `once` to create_response")
        if successor.added:
            raise Failed("a takeover repeats an item: give add_item the same id on every worker")
        return "did not repeat its opening actions after a takeover"

    async def close(self) -> str:
        before = asyncio.all_tasks()
        unused = SimulatedSession(self._adapter, self._speech)
        await unused.open()
        await unused.close()
        session = await self._open_with_turn()
        await session.answer([], only_begin=True)
        await session.close()
        if left := asyncio.all_tasks() - before:
            _, left = await asyncio.wait(left, timeout=CANCEL_TIMEOUT)
        if left:
            raise Failed(f"{len(left)} task(s) of a session outlived its on_close")
        return "left no task running when closed before a turn or during a response"

    async def event_loop(self) -> str:
        stall = f"{self._longest_stall * 1000:.0f} ms"
        if self._longest_stall > _MAX_STALL:
            raise Failed(f"blocked for {stall}, which stalls every call: move the work to a thread")
        return f"was never blocked for more than {stall}"

    async def sleep(self) -> str:
        freed = await self._adapter.sleep(self._context)
        if not isinstance(freed, int):
            raise Failed(f"sleep returned {type(freed).__name__}, not the number of bytes freed")
        await self._adapter.wake(self._context)
        await self._full_answer()
        return f"freed {freed} bytes, and answered after waking"


async def _each(parts: list[bytes]) -> AsyncIterator[bytes]:
    for part in parts:
        yield part


def _counts_after_output(chunks: list[Chunk]) -> bool:
    """Whether a `Usage` directly follows the first output, so that the two are stored together."""
    first = next((n for n, chunk in enumerate(chunks) if has_output([chunk])), len(chunks))
    return any(isinstance(chunk, Usage) for chunk in chunks[first + 1 : first + 2])


def _content(chunks: list[Chunk]) -> dict[str, object]:
    progress = progress_of(chunks)
    return {
        "audio": b"".join(chunk.data for chunk in chunks if isinstance(chunk, Audio)),
        "transcript": progress.transcript,
        "text": progress.text,
        "tool calls": [(call.name, call.arguments) for call in progress.calls],
    }


def _compare(moved: list[Chunk], unmoved: list[list[Chunk]], subject: str) -> list[str]:
    """Check that a moved session gave the same output as two runs that did not move.

    Only the kinds of output on which those two runs agree are compared and returned.
    """
    first, second = map(_content, unmoved)
    stable = [kind for kind, value in first.items() if value and value == second[kind]]
    for kind in stable:
        if _content(moved)[kind] != first[kind]:
            raise Failed(f"{subject} has different {kind} from one that was not moved")
    return stable


def _describe_match(stable: list[str]) -> str:
    if not stable:
        return "continued; its output varies, so it was not compared"
    return f"has the same {' and '.join(stable)} as one that was not moved"
