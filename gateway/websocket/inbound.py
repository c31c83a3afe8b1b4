"""Reads one socket's frames, and limits how fast they are read."""

from aiohttp import WSCloseCode, WSMsgType

from broker import Attachment
from broker.concurrency.background_tasks import Spawn
from gateway.session.backpressure import MAX_BACKLOG, wait_for_worker
from gateway.session.client_events import ClientEvents
from gateway.session.envelope import decode_binary_append, decode_text_append, reject_binary
from gateway.session.large_events import let_others_run
from gateway.session.rate_limit import SPACED_EVENT
from gateway.settings import GatewaySettings
from gateway.websocket.outbox import Outbox
from gateway.websocket.receipts import Receipts
from gateway.websocket.socket import Socket

_TEXT = WSMsgType.TEXT


class Inbound(ClientEvents):
    def __init__(
        self,
        socket: Socket,
        attachment: Attachment,
        outbox: Outbox,
        receipts: Receipts,
        settings: GatewaySettings,
        spawn: Spawn,
    ) -> None:
        super().__init__(attachment, outbox, settings, socket.max_event_size, spawn)
        self._socket = socket
        self._outbox = outbox
        self._receipts = receipts

    async def run(self) -> int | None:
        """Read until the socket closes. Returns the client's close code, if it sent one."""
        while True:
            kind, data, _ = await self._socket.receive()
            self._receipts.mark_alive()
            if kind is _TEXT:
                try:
                    if len(data) > SPACED_EVENT:
                        await self._handle_spaced(data, is_binary=False)
                    elif not self._try_append(data, decode_text_append):
                        await self.handle(data.decode())
                except UnicodeDecodeError:
                    await self._socket.close(code=WSCloseCode.INVALID_TEXT)
                    return None
            elif kind is WSMsgType.PONG:
                self._receipts.on_pong(bytes(data))
            elif kind is WSMsgType.PING:
                self._outbox.control(WSMsgType.PONG, bytes(data))
            elif kind is WSMsgType.BINARY:
                if len(data) > SPACED_EVENT:
                    await self._handle_spaced(data, is_binary=True)
                else:
                    self._handle_binary(data)
            else:
                return data if kind is WSMsgType.CLOSE else None
            if self._attachment.writer.backlog >= MAX_BACKLOG:
                await wait_for_worker(
                    self._attachment, self._backpressure_timeout, self._keep_alive
                )
            if self._outbox.full:
                await self._outbox.wait_for_room()
            if self._rate_limit.charge(len(data)) and await self._rate_limit.pause():
                # The client's pongs are queued behind the events that have not been read.
                self._receipts.mark_alive()

    async def _handle_spaced(self, data: bytes, *, is_binary: bool) -> None:
        # Receiving the next large event would block the loop right after this one has.
        with self._socket.reading_paused():
            await self._rate_limit.space_out(len(data))
            await let_others_run(len(data))
            if is_binary:
                self._handle_binary(data)
            elif not self._try_append(data, decode_text_append):
                await self.handle(data.decode())

    def _handle_binary(self, data: bytes) -> None:
        if not self._try_append(data, decode_binary_append):
            self._reject(reject_binary(data, self._max_append_size))

    def _on_ack(self, number: int) -> None:
        self._receipts.on_ack(number)
        self._attachment.acknowledge(self._receipts.received, by_client=True)

    def _keep_alive(self) -> None:
        """Keep both sides from timing out while pings and pongs are not being read."""
        self._receipts.mark_alive()
        self._outbox.control(WSMsgType.PONG, b"")
