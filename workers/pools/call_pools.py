"""The pool sessions of one call. The call's checkpoint names them, for its next worker."""

import asyncio
import math
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import partial

import anyio

from broker.schema.keys import MODEL_NAME
from stayline import StaylineError
from workers.pools import messages
from workers.pools.channel import Channel, Interrupted
from workers.pools.client import PoolClient
from workers.state.session_state import PoolUse

# Unless it is sticky, a session gives its slot back this long after its last request.
_LINGER = 1.0
_RESENDS = 4
_LEAVE_TIMEOUT = 1.0


class CallPools:
    """`uses` is part of the call's state. `on_change` asks for a checkpoint of it."""

    def __init__(
        self,
        client: PoolClient,
        call_id: str,
        uses: dict[str, PoolUse],
        on_change: Callable[[], None],
    ) -> None:
        self.client = client
        self.call_id = call_id
        self.is_closed = False
        self._uses = uses
        self._on_change = on_change
        self._sessions: dict[str, PoolSession] = {}
        self.inherit(uses)

    def inherit(self, uses: dict[str, PoolUse]) -> None:
        """Take over the pool sessions of the call's previous worker."""
        self._uses.update(uses)
        self._sessions |= {name: PoolSession(self, name, use) for name, use in uses.items()}

    def get(self, name: str, sticky: bool, timeout: float) -> "PoolSession":
        if not re.fullmatch(MODEL_NAME, name):
            raise ValueError(f"{name!r} cannot be the name of a pool")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
        if (session := self._sessions.get(name)) is None:
            session = self._sessions[name] = PoolSession(self, name, None)
        session.is_sticky, session.timeout = session.is_sticky or sticky, timeout
        return session

    def record(self, name: str, use: PoolUse | None) -> None:
        if not self.is_closed and self._uses.pop(name, None) != use:
            self._on_change()
        if use is not None:
            self._uses[name] = use

    async def close(self, *, has_moved: bool) -> None:
        """Cancel all requests. If the call has moved, leave its sticky sessions to its worker."""
        self.is_closed = True
        sessions = self._sessions.values()
        await asyncio.gather(*(one.leave(keeps=has_moved and one.is_sticky) for one in sessions))


class PoolSession:
    """Implements `stayline.Pool`. It opens a session on the pool when a request needs one."""

    def __init__(self, call: CallPools, name: str, inherited: PoolUse | None) -> None:
        self.is_sticky = bool(inherited and inherited.sticky)
        self.timeout = 5.0
        self._call = call
        self._name = name
        self._session_id = inherited.session if inherited else None
        self._channel: Channel | None = None
        self._connecting = asyncio.Lock()
        self._requests = 0
        self._linger: asyncio.TimerHandle | None = None
        if inherited:
            call.client.spawn(self._take_over)

    async def request(self, payload: bytes) -> AsyncGenerator[bytes]:
        messages.split(payload)
        self._requests += 1
        has_output, waiting = False, self._call.client.waiting
        try:
            for resends_left in range(_RESENDS, -1, -1):
                try:
                    with waiting():
                        outputs = (await self._connect()).request(payload)
                    async with aclosing(outputs):
                        while True:
                            with waiting():
                                if (output := await anext(outputs, None)) is None:
                                    return
                            has_output = True
                            yield output
                except Interrupted:
                    if has_output or not resends_left:
                        raise
        finally:
            self._requests -= 1
            self._leave_soon()

    async def _take_over(self) -> None:
        """Cancel the previous worker's requests, without waiting for Redis to notice its death."""
        async with self._connecting:
            if self._channel is None and not self._call.is_closed:
                await self._resume()
        self._leave_soon()

    async def _connect(self) -> Channel:
        async with self._connecting:
            if self._call.is_closed:
                message = "The session has ended or has left this worker"
                raise StaylineError("session_closed", message)
            if self._channel is not None and (loss := self._channel.attachment.loss) is not None:
                self._channel = None
                if loss.kind != "dropped":
                    self._session_id = None
            return self._channel or await self._resume() or await self._open()

    async def _resume(self) -> Channel | None:
        if self._session_id and (attachment := await self._call.client.resume(self._session_id)):
            self._channel = Channel(attachment, self.timeout)
            self._channel.send(messages.Cancel())
        return self._channel

    async def _open(self) -> Channel:
        attachment = await self._call.client.open(self._name, self.timeout)
        self._channel, self._session_id = Channel(attachment, self.timeout), attachment.session_id
        self._channel.send(messages.Open(self._call.call_id))
        self._call.record(self._name, PoolUse(self._session_id, self.is_sticky))
        return self._channel

    def _leave_soon(self) -> None:
        if self._linger is not None:
            self._linger.cancel()
        if not (self._requests or self.is_sticky or self._call.is_closed):
            spawn = self._call.client.spawn
            self._linger = asyncio.get_running_loop().call_later(
                _LINGER, spawn, self._leave_if_idle
            )

    async def _leave_if_idle(self) -> None:
        async with self._connecting:
            if self._requests or self.is_sticky:
                return
            channel, self._channel, self._session_id = self._channel, None, None
            self._call.record(self._name, None)
        await _leave(channel, keeps=False)

    async def leave(self, *, keeps: bool) -> None:
        if self._linger is not None:
            self._linger.cancel()
        if self._connecting.locked():
            # Opening can take long during an outage, and the call's slot must not wait for that.
            self._call.client.spawn(partial(self._leave_when_connected, keeps))
        else:
            await self._leave_when_connected(keeps)

    async def _leave_when_connected(self, keeps: bool) -> None:
        async with self._connecting:
            channel, self._channel = self._channel, None
        await _leave(channel, keeps=keeps)


async def _leave(channel: Channel | None, *, keeps: bool) -> None:
    if channel is None or (attachment := channel.attachment).loss is not None:
        return
    try:
        with anyio.move_on_after(_LEAVE_TIMEOUT), suppress(StaylineError):
            if keeps:
                channel.send(messages.Cancel())
                await attachment.flush()
                await attachment.let_go("call_moved")
            else:
                await attachment.end("client_close")
    finally:
        attachment.abandon()
