#!lua flags=allow-oom
-- Takes one session away from a dead gateway or worker, and weighs whether it caused the death.
-- Call:     Evict
-- Outcomes: ok, not_due (the process is alive after all, or no longer holds it), misrouted
--@include call lease vacate finish silence

-- A crash this soon after a takeover is the second in quick succession.
local QUICK_MS = 10000
local SHORTEST_PROBATION_MS = 1000

local function judge(worker)
  local died_at = now - (worker.stalled_ms or 0)
  if worker.suspects == 1 then
    if on_probation(died_at) then return finish('session.closed', 'crash_loop') end
    return release({probation_ms = false})
  end
  if not lease.crashes or died_at - lease.claimed_at > QUICK_MS then
    return release({crashes = 1, probation_ms = false})
  end
  -- A suspect is cleared once its next worker has lasted twice as long as this one did.
  local probation_ms = math.max(2 * (now - lease.claimed_at), SHORTEST_PROBATION_MS)
  release({crashes = lease.crashes + 1, probation_ms = probation_ms})
end

local deadline = tonumber(redis.call('ZSCORE', keys.processes, call.process)) or 0
if deadline > death_line(keys.shard, call.timeout_ms) then return answer('not_due') end
if call.process ~= lease.gateway and call.process ~= lease.worker then
  unhold(call.process)
  return answer('not_due')
end
if misrouted() then return with_lease('misrouted') end

-- A process that left in good order has taken its description with it.
local description = redis.call('HGET', keys.fleet, call.process)
if call.process == lease.gateway then
  detach()
elseif description then
  judge(cjson.decode(description))
else
  release_blameless()
end
return with_lease('ok')
