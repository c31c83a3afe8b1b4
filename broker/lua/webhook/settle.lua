#!lua flags=allow-oom
-- Removes a webhook that was delivered, or schedules its next attempt.
-- Keys:     webhooks, their schedule, totals
-- Call:     SettleWebhook
-- Outcomes: ok, dropped (it failed, and is too old for another attempt)
--@include call webhooks

local stream, schedule, totals = unpack(KEYS)

local MAX_AGE_MS = 24 * 3600000
local MIN_WAIT_MS, MAX_WAIT_MS = 1000, 300000

local age = now - call.at
if call.delivered then
  remove_webhook(stream, schedule, call.id)
elseif age < MAX_AGE_MS then
  -- A wait in proportion to the age is an exponential backoff that needs no count of attempts.
  local wait = math.min(math.max(math.floor(age / 2), MIN_WAIT_MS), MAX_WAIT_MS)
  redis.call('ZADD', schedule, 'XX', now + wait, call.id)
elseif redis.call('ZSCORE', schedule, call.id) then
  remove_webhook(stream, schedule, call.id)
  count_dropped_webhook(totals)
  return answer('dropped')
end
return answer('ok')
