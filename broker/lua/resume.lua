#!lua
-- Attaches the caller's socket in place of any other, and rotates the token.
-- An ended session is left as it is: the caller may still replay its events.
-- Call:     Resume. It names the generation that it replaces, so a late repeat replaces nobody.
-- Outcomes: ok, unknown_session, invalid_token, journal_gap, cursor_ahead, fenced, misrouted
--@include call lease

if not lease.state then return answer('unknown_session') end
if lease.ended_at and now > lease.ended_at + lease.disconnect_grace_ms then
  return answer('unknown_session')
end
if lease.gateway_owner == call.owner then
  return with_lease((lease.gateway or lease.state == 'ended') and 'ok' or 'fenced')
end
if call.token ~= lease.token and call.token ~= lease.previous_token then
  return answer('invalid_token')
end
if call.cursor < tonumber(lease.events_acked) then return answer('journal_gap') end
if call.cursor > tonumber(lease.events_head) then return answer('cursor_ahead') end
if lease.state == 'ended' then return with_lease('ok') end
if call.generation ~= tonumber(lease.generation) then return answer('fenced') end
if misrouted() then return with_lease('misrouted') end

nudge('gateway')
unhold(lease.gateway)
-- The client may never hear of the new token, so the one that it showed holds until it speaks.
save({
  generation = lease.generation + 1, gateway = call.gateway, gateway_owner = call.owner,
  token = call.new_token, previous_token = call.token,
  detached_at = false, active_at = now, activity = 'resume',
})
hold(call.gateway)
return with_lease('ok')
