"""Metrics about a gateway's sockets."""

from prometheus_client import Counter, Gauge

from broker.monitoring.metrics import from_zero
from broker.monitoring.quick_metrics import QuickCounter

SOCKETS = Gauge("stayline_gateway_sockets", "Sockets attached to a session")
MEDIA_CALLS = Gauge(
    "stayline_gateway_media_calls", "Calls whose audio the gateway plays", ["transport"]
)
for _transport in ("twilio", "telnyx", "plivo", "webrtc"):
    MEDIA_CALLS.labels(_transport)
OPENS = from_zero(
    Counter("stayline_gateway_opens_total", "Requests for a new session", ["outcome"]),
    *("ok", "resource_exhausted", "redis_unavailable"),
)
RESUMES = from_zero(
    Counter("stayline_gateway_resumes_total", "Requests to resume a session", ["outcome"]),
    *("ok", "session_resume_expired", "redis_unavailable", "state_lost"),
)
BACKENDS = Gauge("stayline_gateway_backends", "Backends' sockets")
BACKEND_JOINS = from_zero(
    Counter("stayline_gateway_backend_joins_total", "Backends' joins and resumes", ["outcome"]),
    *("ok", "call_not_found"),
)
WEBHOOKS = from_zero(
    Counter("stayline_gateway_webhooks_total", "Attempts to deliver a webhook", ["outcome"]),
    *("delivered", "failed"),
)
EVENTS_RECEIVED = QuickCounter("stayline_gateway_events_received", "Events read from clients")
EVENTS_SENT = QuickCounter("stayline_gateway_events_sent", "Logged events sent to clients")
