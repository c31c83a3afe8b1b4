#!lua flags=allow-oom
-- Trims the events that the client has acknowledged. This does not reset the idle timeout.
-- An ack from the client itself also shows that the client can resume.
-- If the gateway plays the audio, the call also stores the playback position.
-- Call:     Acknowledge
-- Outcomes: ok, cursor_ahead, or the fence's refusal
--@include call lease log

local refused = refusal(lease, call.fence)
if refused then return with_lease(refused) end
if call.by_client and lease.displaceable then save({displaceable = false}) end
if call.cursor > tonumber(lease.events_head) then return answer('cursor_ahead') end

if call.played then save({played_event = call.played[1], played_bytes = call.played[2]}) end
if call.confirmed then save({events_confirmed = call.confirmed}) end
if call.cursor > tonumber(lease.events_acked) then
  save({events_acked = call.cursor})
  trim_through(keys.events, call.cursor)
end
return answer('ok')
