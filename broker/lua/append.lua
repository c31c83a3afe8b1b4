#!lua
-- A gateway's group commit: appends commands to many sessions' logs, each behind its fence.
-- Keys:     deadlines; then for each write: lease, commands, the feed of the worker it expects
-- Call:     Batch of Append
-- Outcomes: for each write: ok, misrouted (with `reader`), gap (with `wanted`), or a refusal
--@include call batch

local FIELDS = {
  'state', 'reason', 'generation', 'gateway', 'gateway_owner', 'worker', 'previous_token',
  'commands_head', 'commands_bytes', 'client_seq', 'closing_at', 'close_timeout_ms',
}

local function append(write, lease_key, commands, feed)
  local lease = read_fields(lease_key, FIELDS)
  local refused = refusal(lease, write.fence)
  if refused then return {outcome = refused, reason = lease.reason} end
  if write.reader ~= lease.worker then return {outcome = 'misrouted', reader = lease.worker} end
  local old_head, old_bytes = tonumber(lease.commands_head), tonumber(lease.commands_bytes)
  if write.first > old_head + 1 then return {outcome = 'gap', wanted = old_head + 1} end

  local head, bytes = extend(commands, old_head, old_bytes, write.first, write.entries,
                             'generation', write.fence.number)
  redis.call('HSET', lease_key, 'commands_head', head, 'commands_bytes', bytes,
             'client_seq', math.max(lease.client_seq, write.client_seq),
             'active_at', now, 'activity', write.activity)
  if lease.previous_token then redis.call('HDEL', lease_key, 'previous_token') end
  if write.close_reason and not lease.closing_at then
    redis.call('HSET', lease_key, 'closing_at', now, 'close_reason', write.close_reason)
    redis.call('ZADD', KEYS[1], 'LT', now + lease.close_timeout_ms, write.session)
  end
  if lease.worker and head > old_head then copy_to(feed, write, bytes - old_bytes) end
  return {outcome = 'ok'}
end

return write_all(append, 3)
