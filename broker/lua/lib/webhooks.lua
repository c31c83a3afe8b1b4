-- Queues a webhook. The stream holds its fields, and a sorted set holds when it is next due.
local MAX_WEBHOOKS = 100000

local function remove_webhook(stream, schedule, id)
  -- An ACL that denies XDEL must not keep a session from ending.
  redis.pcall('XDEL', stream, id)
  redis.call('ZREM', schedule, id)
end

local function count_dropped_webhook(totals)
  local dropped = redis.call('HGET', totals, 'webhooks_dropped') or 0
  redis.call('HSET', totals, 'webhooks_dropped', dropped + 1)
end

local function queue_webhook(stream, schedule, totals, ...)
  if redis.call('ZCARD', schedule) >= MAX_WEBHOOKS then
    local oldest = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
    if oldest then remove_webhook(stream, schedule, oldest[1]) end
    count_dropped_webhook(totals)
  end
  redis.call('ZADD', schedule, now, redis.call('XADD', stream, '*', 'at', now, ...))
end
