#!lua flags=allow-oom
-- Ends a session if it is live, and deletes everything that its caller or its model said.
-- Call:     Purge
-- Outcomes: ok (with the lease, unless it has expired), unknown_session, misrouted
--@include call lease finish

if lease.state and lease.state ~= 'ended' then
  if misrouted() then return with_lease('misrouted') end
  -- The events log is deleted below, so the gateway must get the last events from its feed.
  finish('session.closed', call.reason, nil, {copy_to_feed = true})
end

-- A stream's entry cannot be changed, so a copy without the metadata replaces the billing record.
local function purge_usage_record(id)
  local entry = id and redis.call('XRANGE', keys.ended, id, id)[1]
  local fields = entry and entry[2]
  if fields and fields[#fields] ~= '{}' and redis.pcall('XDEL', keys.ended, id) == 1 then
    fields[#fields] = '{}'
    add_usage_record(unpack(fields))
  end
end

local had_transcript = redis.call('UNLINK', keys.transcript) > 0
local outcome = redis.call('HGET', keys.summary, 'outcome')
if not (outcome or lease.state or had_transcript) then return answer('unknown_session') end
purge_usage_record(redis.call('HGET', keys.summary, 'usage_record'))
if outcome then redis.call('HSET', keys.summary, 'metadata', '{}', 'reason', outcome) end
if lease.state then
  save({
    purged_at = lease.purged_at or now, session = false, caller_session = false,
    close_reason = false,
    reason = outcome or outcome_of(lease.reason), events_acked = lease.events_head,
  })
  redis.call('UNLINK', keys.events, keys.backend_events)
end
return with_lease('ok')
