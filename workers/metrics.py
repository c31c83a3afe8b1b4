"""What a worker reports about its own sessions."""

from prometheus_client import Counter, Gauge

SLOTS = Gauge("stayline_worker_slots", "Sessions that this worker can run at once")
SESSIONS = Gauge("stayline_worker_sessions", "Sessions that this worker runs")
CLAIMS = Counter("stayline_worker_claims_total", "Sessions claimed: new or takeover", ["kind"])
RESPONSES = Counter("stayline_worker_responses_total", "Responses that ended", ["status"])
ADAPTER_ERRORS = Counter(
    "stayline_worker_adapter_errors_total", "Exceptions from the adapter", ["method"]
)
