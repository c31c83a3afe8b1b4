-- Why sessions end, as metrics and bills have it. A client's own reason counts as client_close,
-- and an adapter's own as other.
local OUTCOMES = {
  'client_close', 'operator_close', 'abandoned', 'idle_ttl_expired', 'disconnect_grace_expired',
  'session_expired', 'resource_exhausted', 'worker_unavailable', 'crash_loop', 'input_backpressure',
  'engine_error', 'state_lost', 'internal_error', 'other',
}
