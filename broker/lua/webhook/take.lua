#!lua flags=allow-oom
-- Returns webhooks that are due, and reserves them. If their sender dies, they become due again.
-- Keys:     webhooks, their schedule, totals
-- Call:     TakeWebhooks
-- Outcomes: ok, with each webhook's fields and `id` in `entries`
--@include call

local stream, schedule = unpack(KEYS)

local taken = {}
for _, id in ipairs(redis.call('ZRANGE', schedule, '-inf', now, 'BYSCORE', 'LIMIT', 0, call.limit)) do
  local entry = redis.call('XRANGE', stream, id, id)[1]
  if entry then
    local webhook = {id = id}
    for index = 1, #entry[2], 2 do webhook[entry[2][index]] = entry[2][index + 1] end
    table.insert(taken, webhook)
    redis.call('ZADD', schedule, now + call.reserve_ms, id)
  else
    redis.call('ZREM', schedule, id)
  end
end
return answer('ok', {entries = taken})
