-- Lists the reasons for a session's end, as metrics and billing records report them.
-- A client's custom reason counts as `client_close`, the reason of a hang-up by an adapter or a
-- backend as `hangup`, and the code of an adapter's error as `other`.
local OUTCOMES = {
  'client_close', 'operator_close', 'abandoned', 'idle_ttl_expired', 'disconnect_grace_expired',
  'session_expired', 'resource_exhausted', 'worker_unavailable', 'crash_loop', 'input_backpressure',
  'engine_error', 'state_lost', 'internal_error', 'displaced', 'hangup', 'other',
}
