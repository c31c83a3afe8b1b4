"""A gateway's limits and timeouts."""

import base64

from msgspec import Struct

from broker import Timeouts
from stayline import StaylineError
from stayline.events import MAX_EVENT_BYTES


class WebhookTarget:
    """Where to send webhooks. It is no `Struct`, whose `repr` would show the secret."""

    def __init__(self, url: str, secret: str) -> None:
        self.url = url
        prefix, _, encoded = secret.strip().partition("_")
        try:
            self.secret = base64.b64decode(encoded, validate=True)
        except ValueError:
            self.secret = b""
        if prefix != "whsec" or not self.secret:
            raise StaylineError(
                "invalid_webhook_secret",
                "Set STAYLINE_WEBHOOK_SECRET to whsec_ followed by a key in base64, such as the "
                'output of: echo "whsec_$(openssl rand -base64 32)"',
            )


class WebRtcAddress(Struct, frozen=True):
    """Where callers send their WebRTC traffic. Each call has a UDP port of its own."""

    host: str
    """The IP address that callers are given."""
    bound_host: str
    ports: range = range(1)
    """Port 0 is any free port."""


class GatewaySettings(Struct, frozen=True, kw_only=True):
    timeouts: Timeouts = Timeouts()
    default_model: str | None = None
    queue_limit: int = 1024
    drain_timeout: float = 3600
    ping_interval: float = 5
    backpressure_timeout: float = 30
    handshake_timeout: float = 10
    max_unauthenticated: int = 4096
    max_event_size: int = MAX_EVENT_BYTES
    max_event_rate: int = 1000
    webhook: WebhookTarget | None = None
    """If this is set, `timeouts.transcript_ttl` must be too."""
    webrtc: WebRtcAddress | None = None
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] | None = ()
    """Host names to accept besides loopback, if there are no keys. `None` accepts any host."""
