-- Names the keys of a script about one session, and loads the lease. Change the lease with `save`.
--@include fence feed

local keys = {
  lease = KEYS[1], commands = KEYS[2], events = KEYS[3], checkpoint = KEYS[4],
  shard = KEYS[5], deadlines = KEYS[6], processes = KEYS[7], holdings = KEYS[8], fleet = KEYS[9],
  -- These five keys depend on the lease, so the caller derives them from the route that it expects.
  queue = KEYS[10], bell = KEYS[11], gateway_feed = KEYS[12], worker_feed = KEYS[13],
  detached = KEYS[14],
  tenancies = KEYS[15], opens = KEYS[16], cache = KEYS[17],
  timeline = KEYS[18], summary = KEYS[19], ended = KEYS[20], totals = KEYS[21],
  displaceable = KEYS[22],
  -- The scripts that run most often are not given the remaining keys.
  transcript = KEYS[23], backend_events = KEYS[24], webhooks = KEYS[25], webhook_schedule = KEYS[26],
  backends = KEYS[27], backend_commands = KEYS[28],
}
local route = cmsgpack.unpack(ARGV[2])
local session = call.session

local lease = {}
do
  local flat = redis.call('HGETALL', keys.lease)
  for index = 1, #flat, 2 do lease[flat[index]] = flat[index + 1] end
end

local function with_lease(outcome, fields)
  fields = fields or {}
  fields.lease = lease.state and lease or nil
  return answer(outcome, fields)
end

local function misrouted()
  return route.model ~= lease.model or route.gateway ~= lease.gateway
      or route.worker ~= lease.worker
end

-- Only the census reads this set. A session's score is the end of its grace period.
local function update_detached_set()
  if lease.state ~= 'detached' then return redis.call('ZREM', keys.detached, session) end
  redis.call('ZADD', keys.detached, (lease.detached_at or now) + lease.disconnect_grace_ms, session)
end

-- Returns the session's entry in the `displaceable` set, if a new call may end it: it has no
-- socket, and its client never resumed, numbered its input or sent an ack.
local function displaceable_entry()
  return lease.displaceable and lease.detached_at and not lease.ended_at and not lease.closing_at
      and tonumber(lease.generation) == 1 and tonumber(lease.client_seq) == 0
      and string.format('%s/%s %d %s', lease.tenant, lease.model, lease.detached_at, session)
end

local function update_displaceable_set(old_entry)
  local entry = displaceable_entry()
  if old_entry and not entry then redis.call('ZREM', keys.displaceable, old_entry) end
  if entry and not old_entry then
    redis.call('ZADD', keys.displaceable, 0, entry)
    -- The set expires, because scripts of release 0.1.0 end sessions without removing them.
    redis.call('PEXPIRE', keys.displaceable, lease.disconnect_grace_ms, 'NX')
    redis.call('PEXPIRE', keys.displaceable, lease.disconnect_grace_ms, 'GT')
  end
end

-- Writes the changes to the lease, and updates `state`. A value of `false` removes the field.
local function save(changes)
  local was_detached, old_entry = lease.state == 'detached', displaceable_entry()
  for name, value in pairs(changes) do lease[name] = value or nil end
  lease.state = lease.ended_at and 'ended' or not lease.worker and 'queued'
      or not lease.gateway and 'detached' or 'active'
  local set, unset = {'state', lease.state}, {}
  for name, value in pairs(changes) do
    if value then
      table.insert(set, name)
      table.insert(set, value)
    else
      table.insert(unset, name)
    end
  end
  redis.call('HSET', keys.lease, unpack(set))
  if #unset > 0 then redis.call('HDEL', keys.lease, unpack(unset)) end
  if was_detached ~= (lease.state == 'detached') then update_detached_set() end
  update_displaceable_set(old_entry)
end

-- Answers a retry of a call that took effect. It writes again, so that WAIT covers the first try.
local function answer_retry(outcome)
  save({})
  return with_lease(outcome)
end

-- Makes a reaper check the session's timeouts no later than `time`. An early check is harmless,
-- because session/expire.lua computes the real deadline. So activity need not update the score.
local function schedule_check(time)
  redis.call('ZADD', keys.deadlines, 'LT', time, session)
end

-- Tells the session's gateway or worker to read the lease again.
local function notify(role)
  if lease[role] then publish(keys[role .. '_feed'], {{session = session}}) end
end

local function add_holding(process)
  redis.call('ZADD', keys.holdings, 0, process .. '/' .. session)
  -- Register the process, so that a reaper finds it even if it dies before its next heartbeat.
  redis.call('ZADD', keys.processes, 'NX', now + 5000, process)
end

local function remove_holding(process)
  if process then redis.call('ZREM', keys.holdings, process .. '/' .. session) end
end
