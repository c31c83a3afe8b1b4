#!lua flags=allow-oom
-- Records a process's heartbeat on one shard, and creates or renews the process's feed.
-- Keys:     shard, processes, fleet, present, the caller's feed, the caller's orders
-- Call:     Heartbeat
-- Outcomes: ok, with the caller's `orders`
--@include call outage presence

local shard, processes, fleet, present, feed, orders = unpack(KEYS)

detect_outage(shard, call.timeout_ms)
redis.call('ZADD', processes, now + call.timeout_ms, call.process)
-- Workers of release 0.1.0 read `seen_at` when they decide whether a session is a suspect.
redis.call('HSET', fleet, call.process,
           string.format('{"seen_at":%d,%s', now, call.description:sub(2)))
-- Redis may have lost writes during the disconnect, so record the time for session/resume.lua.
if call.reconnected then redis.call('HSET', shard, 'reconnected_at', now) end
if call.model then redis.call('HSET', shard, 'model:' .. call.model, now) end
if call.is_pool then
  redis.call('HSET', shard, 'pool:' .. call.model, now)
elseif call.model then
  redis.call('HDEL', shard, 'pool:' .. call.model)
end
-- fleet/find_due.lua checks only the workers that were present at their last heartbeat. A gateway
-- needs no quick check, because its clients notice a closed socket and resume by themselves.
if call.model then
  redis.call(call.channel and is_present(call.channel) and 'SADD' or 'SREM', present, call.process)
end

if redis.call('EXISTS', feed) == 0 then
  -- Take the first number from the clock, so that the reader sees a gap if the feed was recreated.
  local first = string.format('0-%s%06d', clock[1], clock[2])
  redis.call('XADD', feed, first, 'copies', cmsgpack.pack({}))
end
redis.call('PEXPIRE', feed, call.timeout_ms * 10)
return answer('ok', {orders = redis.call('ZRANGE', orders, now, '+inf', 'BYSCORE')})
