#!lua
-- Attaches the caller's socket in place of any other, and rotates the resume token.
-- An ended session is not attached, but the caller may still replay its events.
-- Call:     Resume. It names the generation to replace, so a late retry has no effect.
-- Outcomes: ok, unknown_session, invalid_token, journal_gap, fenced, misrouted; or, with
--           `was_away`, cursor_ahead and cursor_unseen
--@include call lease writers timeline presence

-- Longer than the delay between the end of an outage and the start of a grace period.
local OUTAGE_MARGIN_MS = 15000

-- `was_away` tells the caller that a recent outage may explain the cursor.
local function refuse_cursor(outcome)
  local marks = redis.call('HMGET', keys.shard, 'back_at', 'reconnected_at')
  local outage_at = math.max(marks[1] or 0, marks[2] or 0)
  return with_lease(outcome,
                    {was_away = now - outage_at < lease.disconnect_grace_ms + OUTAGE_MARGIN_MS})
end

if not lease.state or lease.purged_at then return answer('unknown_session') end
if lease.ended_at and now > lease.ended_at + lease.disconnect_grace_ms then
  return answer('unknown_session')
end
if lease.gateway_owner == call.owner then
  return answer_retry((lease.gateway or lease.state == 'ended') and 'ok' or 'fenced')
end
if call.token ~= lease.token and call.token ~= lease.previous_token and not call.without_token then
  return answer('invalid_token')
end
-- If the gateway plays the audio, the client needs only the other events.
local has_all = call.from_acked
    and (call.without_token or call.cursor >= (tonumber(lease.events_confirmed) or 0))
if call.cursor < tonumber(lease.events_acked) and not has_all then return answer('journal_gap') end
-- No socket was sent the events from `events_unseen` on. A client with such a cursor can only have
-- received it from a worker whose writes Redis has lost.
if call.cursor >= (tonumber(lease.events_unseen) or math.huge) then
  return refuse_cursor('cursor_unseen')
end
if call.cursor > tonumber(lease.events_head) then return refuse_cursor('cursor_ahead') end
if lease.state == 'ended' then
  save({events_unseen = false})
  return with_lease('ok')
end
if call.generation ~= tonumber(lease.generation) then return answer('fenced') end
if misrouted() then return with_lease('misrouted') end

if lease.gateway then
  -- A client usually notices that its gateway has died before a reaper does.
  local is_lost = subscribers(call.channels .. lease.gateway) == 0
  add_to_timeline('detached', lease.gateway, is_lost and 'gateway_lost' or 'socket_replaced')
end
notify('gateway')
remove_holding(lease.gateway)
-- The new token may not reach the client, so the old one stays valid until the client is active.
save({
  generation = lease.generation + 1, gateway = call.gateway, gateway_owner = call.owner,
  token = call.new_token, previous_token = not call.without_token and call.token,
  detached_at = false, active_at = now, activity = 'resume', events_unseen = false,
  command_writers = with_writer(lease.command_writers, lease.commands_head + 1, call.owner),
})
add_holding(call.gateway)
add_to_timeline('resumed', call.gateway)
return with_lease('ok')
