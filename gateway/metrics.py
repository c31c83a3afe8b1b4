"""What a gateway reports about its own sockets."""

from prometheus_client import Counter, Gauge

SOCKETS = Gauge("stayline_gateway_sockets", "Sockets attached to a session")
OPENS = Counter("stayline_gateway_opens_total", "Requests for a new session", ["outcome"])
RESUMES = Counter("stayline_gateway_resumes_total", "Requests to resume a session", ["outcome"])
EVENTS_RECEIVED = Counter("stayline_gateway_events_received_total", "Events read from clients")
EVENTS_SENT = Counter("stayline_gateway_events_sent_total", "Logged events sent to clients")
