#!lua
-- Creates a session's lease, attaches the calling gateway, and queues the session for its model.
-- Call:     Open. The caller chooses the session's id, so the call is safe to retry.
-- Outcomes: ok, model_not_found, is_pool, queue_full, no_room, too_many (with `may_displace`),
--           too_often (with `wait_ms`)
--@include call lease release rate_limit writers memory

-- The remaining memory is reserved for running sessions.
local MAX_MEMORY_SHARE = 0.9

if lease.state then return answer_retry('ok') end
if redis.call('HEXISTS', keys.shard, 'model:' .. route.model) == 0 then
  return answer('model_not_found')
end
if not call.allows_pool and redis.call('HEXISTS', keys.shard, 'pool:' .. route.model) == 1 then
  return answer('is_pool')
end
if redis.call('ZCOUNT', keys.queue, 0, '+inf') >= call.queue_limit then
  return answer('queue_full')
end
if not has_room(0, MAX_MEMORY_SHARE) then return answer('no_room') end
local first, last = '[' .. call.tenant .. '/', '(' .. call.tenant .. '0'
local excess = call.max_sessions
    and redis.call('ZLEXCOUNT', keys.tenancies, first, last) - call.max_sessions
if excess and excess >= 0 then
  -- With a weight of 0 this counts nothing, and only checks that one more open would fit.
  local is_too_often = call.opens_per_minute
      and count_or_wait(keys.opens, call.tenant, session, 0, call.opens_per_minute - 1)
  return answer('too_many', {may_displace = excess == 0 and not is_too_often})
end
local wait_ms = call.opens_per_minute
    and count_or_wait(keys.opens, call.tenant, session, 1, call.opens_per_minute)
if wait_ms then return answer('too_often', {wait_ms = wait_ms}) end

redis.call('ZADD', keys.tenancies, 0, call.tenant .. '/' .. session)
save({
  id = session, model = route.model, tenant = call.tenant, dialect = call.dialect,
  generation = 1, gateway = call.gateway, gateway_owner = call.owner, token = call.token,
  term = 0, commits = 0,
  opened_at = now, queued_at = now, active_at = now, activity = 'attach',
  idle_ttl_ms = call.idle_ttl_ms or false, disconnect_grace_ms = call.disconnect_grace_ms,
  queue_timeout_ms = call.queue_timeout_ms, takeover_timeout_ms = call.takeover_timeout_ms,
  close_timeout_ms = call.close_timeout_ms, max_length_ms = call.max_length_ms or false,
  timeline_ttl_ms = call.timeline_ttl_ms, displaceable = call.displaceable and 1 or false,
  transcript_ttl_ms = call.transcript_ttl_ms or false, webhooks = call.webhooks and 1 or false,
  traceparent = call.traceparent or false,
  client_seq = 0, commands_head = 0, commands_bytes = 0, commands_applied = 0,
  commands_checkpointed = 0, events_head = 0, events_bytes = 0, events_acked = 0,
  command_writers = with_writer(nil, 1, call.owner),
})
add_holding(call.gateway)
add_to_timeline('opened', call.gateway)
enqueue()
schedule_check(now + math.min(call.queue_timeout_ms, call.idle_ttl_ms or math.huge,
                              call.max_length_ms or math.huge))
return with_lease('ok')
