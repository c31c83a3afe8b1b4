"""Each check returns what it saw, or raises `Failed`."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from stayline import (
    Adapter,
    Audio,
    Chunk,
    InterruptContext,
    LoadContext,
    Progress,
    RestoreContext,
    SnapshotContext,
)
from workers.conformance.rehearsal import Rehearsal, progress_of
from workers.guest import SNAPSHOT_CAPS, Purpose, overrides
from workers.loader import describe
from workers.responder import CANCEL_PATIENCE

_TICK = 0.01
_LONGEST_STALL = 0.5


class Failed(Exception):
    pass


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str


class Checks:
    """For an adapter that has been loaded. `speech` is what the caller says."""

    def __init__(self, adapter: Adapter, context: LoadContext, speech: Audio, timeout: float):
        self._adapter = adapter
        self._context = context
        self._speech = speech
        self._timeout = timeout
        self._longest_stall = 0.0

    async def run(self) -> AsyncIterator[Finding]:
        watching = asyncio.create_task(self._watch_loop())
        for check in (self.respond, self.cancel, self.snapshot, self.takeover, self.close):
            yield await self._find(check)
        watching.cancel()
        yield await self._find(self.event_loop)
        # No call is open while a model sleeps or wakes, so it may block the loop then.
        yield await self._find(self.sleep)

    async def _find(self, check: Callable[[], Awaitable[str]]) -> Finding:
        name, task = check.__name__.replace("_", " "), asyncio.ensure_future(check())
        await asyncio.wait([task], timeout=self._timeout)
        if not task.done():
            task.cancel()
            return Finding(name, False, f"did not end within {self._timeout:g} s")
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

    async def _after_a_turn(self) -> Rehearsal:
        session = Rehearsal(self._adapter, self._speech)
        await session.open()
        await session.say()
        return session

    async def _whole_answer(self, session: Rehearsal | None = None) -> list[Chunk]:
        session, chunks = session or await self._after_a_turn(), list[Chunk]()
        await session.answer(chunks)
        await session.close()
        return chunks

    async def respond(self) -> str:
        answers = await asyncio.gather(self._whole_answer(), self._whole_answer())
        if any(progress_of(answer) == Progress() for answer in answers):
            raise Failed("a response had neither audio nor text")
        return "answered two sessions at once"

    async def cancel(self) -> str:
        session, chunks = await self._after_a_turn(), list[Chunk]()
        answering = asyncio.create_task(session.answer(chunks))
        while not answering.done() and progress_of(chunks) == Progress():
            await asyncio.sleep(_TICK)
        if answering.done():
            answering.result()
            await session.close()
            return "the response was over before it could be cancelled"
        answering.cancel()
        cancelled_at, count = time.monotonic(), len(chunks)
        interruption = InterruptContext(
            session=session,
            response_id=session.response_id,
            request_id=session.request_id,
            reason="barge_in",
        )
        await self._adapter.on_interrupt(interruption)
        await asyncio.wait([answering], timeout=CANCEL_PATIENCE)
        took = time.monotonic() - cancelled_at
        if took >= CANCEL_PATIENCE or len(chunks) > count:
            raise Failed("respond went on after it was cancelled: let CancelledError through")
        if not answering.cancelled():
            answering.result()
        await session.say()
        await self._whole_answer(session)
        return f"stopped in {took * 1000:.0f} ms, and answered the next turn"

    async def snapshot(self) -> str:
        sizes = []
        for purpose in SNAPSHOT_CAPS:
            session = await self._after_a_turn()
            data = await self._snapshot(session, purpose)
            if data is None:
                await session.close()
                continue
            await self._whole_answer(await self._move(session, data, None))
            sizes.append(f"{len(data)} bytes for a {purpose}")
        return f"restored {' and '.join(sizes)}" if sizes else "takes none"

    async def _snapshot(self, session: Rehearsal, purpose: Purpose) -> bytes | None:
        cap = SNAPSHOT_CAPS[purpose]
        context = SnapshotContext(session=session, purpose=purpose, max_bytes=cap)
        data = await self._adapter.snapshot(context)
        if data is None:
            return None
        if not isinstance(data, bytes):
            raise Failed(f"snapshot returned {type(data).__name__}, not bytes or None")
        if len(data) > cap:
            raise Failed(f"a snapshot for a {purpose} has {len(data)} bytes; the most is {cap}")
        if not overrides(self._adapter, "restore"):
            raise Failed("it takes snapshots but has no restore")
        return data

    async def _move(
        self, session: Rehearsal, snapshot: bytes | None, progress: Progress | None
    ) -> Rehearsal:
        successor = session.moved()
        await session.close("moved")
        if snapshot is None:
            await successor.open()
        else:
            context = RestoreContext(session=successor, snapshot=snapshot, progress=progress)
            await self._adapter.restore(context)
        return successor

    async def takeover(self) -> str:
        continues = self._adapter.capabilities.continues_responses
        session, chunks = await self._after_a_turn(), list[Chunk]()
        await session.answer(chunks, only_begin=True)
        progress = progress_of(chunks)
        successor = await self._move(session, await self._snapshot(session, "drain"), progress)
        if not continues:
            await successor.say()
            await self._whole_answer(successor)
            return "a moved response ends incomplete, and the next turn works"
        await successor.answer(chunks, progress)
        await successor.close()
        unmoved = [_content(await self._whole_answer()) for _ in range(2)]
        # What differs from run to run, such as sampled sound, cannot be compared.
        stable = [kind for kind, value in unmoved[0].items() if value and value == unmoved[1][kind]]
        for kind in stable:
            if _content(chunks)[kind] != unmoved[0][kind]:
                raise Failed(f"a moved response has other {kind}: go on from context.progress")
        if stable:
            return f"a moved response has the same {' and '.join(stable)} as one that stayed"
        return "a moved response went on; its output varies, so it was not compared"

    async def close(self) -> str:
        before = asyncio.all_tasks()
        unused = Rehearsal(self._adapter, self._speech)
        await unused.open()
        await unused.close()
        session = await self._after_a_turn()
        await session.answer([], only_begin=True)
        await session.close()
        if left := asyncio.all_tasks() - before:
            _, left = await asyncio.wait(left, timeout=CANCEL_PATIENCE)
        if left:
            raise Failed(f"{len(left)} task(s) of a session outlived its on_close")
        return "left no task behind, before a turn or in the middle of one"

    async def event_loop(self) -> str:
        stall = f"{self._longest_stall * 1000:.0f} ms"
        if self._longest_stall > _LONGEST_STALL:
            raise Failed(f"blocked for {stall}, which stops every call: move that to a thread")
        return f"was never blocked for more than {stall}"

    async def sleep(self) -> str:
        freed = await self._adapter.sleep(self._context)
        if not isinstance(freed, int):
            raise Failed(f"sleep returned {type(freed).__name__}, not the number of bytes freed")
        await self._adapter.wake(self._context)
        await self._whole_answer()
        return f"freed {freed} bytes, and answered after waking"


def _content(chunks: list[Chunk]) -> dict[str, bytes | str]:
    progress = progress_of(chunks)
    audio = b"".join(chunk.data for chunk in chunks if isinstance(chunk, Audio))
    return {"audio": audio, "transcript": progress.transcript, "text": progress.text}
