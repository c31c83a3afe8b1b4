"""What every process reports about its use of Redis."""

from prometheus_client import Counter

REDIS_FAILURES = Counter(
    "stayline_redis_failures_total", "Calls to Redis that got no answer", ["link"]
)
FEED_RESYNCS = Counter(
    "stayline_feed_resyncs_total", "Times that all sessions caught up from their logs"
)
REAPED = Counter(
    "stayline_reaped_total", "Sessions expired, or taken from a dead process", ["action"]
)
UNREPLICATED = Counter(
    "stayline_redis_unreplicated_total", "Waits for a replica that timed out or were denied"
)
LOST_TAILS = Counter(
    "stayline_lost_tails_total", "Times that Redis had forgotten a session's writes", ["outcome"]
)
