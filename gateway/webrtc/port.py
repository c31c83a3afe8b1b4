"""Gives a call one UDP port. aiortc has no settings for this, so the module uses its internals."""

import asyncio
import errno
import random
import socket
import time
from typing import Any

from aioice import Candidate, Connection
from aioice.candidate import candidate_foundation, candidate_priority
from aioice.ice import StunProtocol
from aiortc import RTCIceGatherer

from gateway.settings import WebRtcAddress
from stayline import StaylineError

# A call sends 50 packets of audio a second. Its events need more, but only for a moment.
_MAX_MEDIA_PER_SECOND, _MAX_OTHERS_PER_SECOND = 200, 1000


class _LimitedProtocol(StunProtocol):
    """Drops excess packets, because aiortc would queue them without a limit."""

    def __init__(self, ice: Connection) -> None:
        super().__init__(ice)
        self._second = 0
        self._counts: dict[tuple[bool, bool], int] = {}

    def datagram_received(self, data: bytes | str, addr: tuple[Any, ...]) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._counts = second, {}
        # RFC 7983 tells RTP by its first byte. Other senders must not use up the caller's share.
        is_media = b"\x80" <= bytes(data[:1]) <= b"\xbf"  # type: ignore[arg-type]
        kind = (is_media, self.receiver.is_paired(self, addr[:2]))
        self._counts[kind] = count = self._counts.get(kind, 0) + 1
        if count <= (_MAX_MEDIA_PER_SECOND if is_media else _MAX_OTHERS_PER_SECOND):
            super().datagram_received(data, addr)


async def open_port(gatherer: RTCIceGatherer, address: WebRtcAddress) -> None:
    """Make a new port the gatherer's only candidate. Closing the peer connection closes it."""
    ice, bound = gatherer._connection, _bind(address)
    _, protocol = await asyncio.get_running_loop().create_datagram_endpoint(
        lambda: _LimitedProtocol(ice), sock=bound
    )
    protocol.local_candidate = Candidate(
        foundation=candidate_foundation("host", "udp", address.host),
        component=1,
        transport="udp",
        priority=candidate_priority(1, "host"),
        host=address.host,
        port=bound.getsockname()[1],
        type="host",
    )
    ice._protocols.append(protocol)
    ice._local_candidates.append(protocol.local_candidate)
    ice._local_candidates_start = ice._local_candidates_end = True


def _bind(address: WebRtcAddress) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    bound, ports = socket.socket(family, socket.SOCK_DGRAM), address.ports
    first, cause = random.randrange(len(ports)), "every port of --webrtc-ports is in use"
    for index in range(len(ports)):
        try:
            bound.bind((address.bound_host, ports[(first + index) % len(ports)]))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                cause = error.strerror or str(error)
                break
        else:
            return bound
    bound.close()
    message = f"This gateway cannot open a UDP port: {cause}"
    raise StaylineError("gateway_overloaded", message, retryable=True)
