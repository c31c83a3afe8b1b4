-- Appends to and trims the log of events for a session's backends.
--@include log

-- A backend that is further behind than this loses events, so that it cannot hold the caller up.
local MAX_BACKEND_BYTES = 16 * 2 ^ 20

local function trim_backend_events(lease_key, log, number)
  trim_through(log, number)
  redis.call('HSET', lease_key, 'backend_events_trimmed', digits(number))
end

-- Each event is a list of its number, its audience and its JSON.
local function extend_backend_events(lease_key, log, events)
  local bytes = tonumber(redis.call('HGET', lease_key, 'backend_events_bytes')) or 0
  for _, event in ipairs(events) do
    redis.call('XADD', log, digits(event[1]),
               'offset', digits(bytes), 'to', event[2], 'body', event[3])
    bytes = bytes + #event[3]
  end
  redis.call('HSET', lease_key, 'backend_events_bytes', digits(bytes))
  while bytes > MAX_BACKEND_BYTES do
    local oldest = redis.call('XRANGE', log, '-', '+', 'COUNT', 1)[1]
    if not oldest or bytes - oldest[2][2] <= MAX_BACKEND_BYTES then break end
    trim_backend_events(lease_key, log, tonumber(oldest[1]:match('%d+')))
  end
end
