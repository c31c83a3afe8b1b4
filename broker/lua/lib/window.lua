-- Counts what each tenant did in the last minute, in one sorted set of TENANT/TIME/ID.
local WINDOW_MS = 60000

-- Records one more and returns nil, or returns how long it is until there is room for one.
local function count_or_wait(window, tenant, id, limit)
  local first, last = '[' .. tenant .. '/', '(' .. tenant .. '0'
  redis.call('ZREMRANGEBYLEX', window, first, string.format('(%s/%d', tenant, now - WINDOW_MS))
  if redis.call('ZLEXCOUNT', window, first, last) >= limit then
    local oldest = redis.call('ZRANGE', window, first, last, 'BYLEX', 'LIMIT', 0, 1)[1]
    return oldest and oldest:match('/(%d+)/') + WINDOW_MS - now or WINDOW_MS
  end
  redis.call('ZADD', window, 0, string.format('%s/%d/%s', tenant, now, id))
  redis.call('PEXPIRE', window, WINDOW_MS)
end
