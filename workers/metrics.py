"""What a worker reports about its own sessions."""

from prometheus_client import Counter, Gauge, Histogram

SLOTS = Gauge("stayline_worker_slots", "Sessions that this worker can run at once")
SESSIONS = Gauge("stayline_worker_sessions", "Sessions that this worker runs")
CLAIMS = Counter("stayline_worker_claims_total", "Sessions claimed: new or takeover", ["kind"])
RESPONSES = Counter("stayline_worker_responses_total", "Responses that ended", ["status"])
ADAPTER_ERRORS = Counter(
    "stayline_worker_adapter_errors_total", "Exceptions from the adapter", ["method"]
)
FIRST_AUDIO = Histogram(
    "stayline_worker_first_audio_seconds",
    "From the start of a response to its first audio",
    buckets=(0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30),
)
CACHES = Counter(
    "stayline_worker_caches_total", "Caches of sessions that moved", ["direction", "outcome"]
)
