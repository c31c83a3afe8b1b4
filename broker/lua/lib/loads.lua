-- Keeps a model's `loads` hash: the load of each worker that has a free slot, and their totals.

-- A worker reports its load at least once a second.
local LOAD_TTL_MS = 2500
-- A worker of release 0.1.0 takes this field for a dead worker and removes it, which is harmless.
local TOTALS = 'totals'
-- A worker of release 0.1.0 may join after `layout upgrade`, if it was still loading its model or
-- was frozen. It runs for a second before it sees the new layout, and would end the calls that it
-- claimed. This field is not JSON, so that worker's script fails before it is offered a session.
local GUARD, GUARD_TTL_MS = 'guard', 3600 * 1000

-- Adds a load to the totals, or subtracts it if `sign` is -1.
local function add_load(totals, process, load, sign)
  if load.weight then
    totals.weights[process] = sign > 0 and not load.lagging and load.weight or nil
  end
  local group = load.weight and totals.weighted or load.lagging and totals.lagging or totals.ready
  group.used, group.slots = group.used + sign * load.used, group.slots + sign * load.slots
  totals.workers = totals.workers + sign
end

-- Whether a worker's share would include the next new session.
local function is_next(load, totals)
  return (totals.ready.used + 1) * load.slots > load.used * totals.ready.slots
end

-- Returns a function that names the weighted worker, if any, to which a new session belongs.
-- The end of a session's id is random, so each worker gets its weight in percent of the sessions.
local function weighted_owners(totals)
  local processes = {}
  for process in pairs(totals.weights) do table.insert(processes, process) end
  table.sort(processes)
  return function(session)
    local percent = tonumber(session:sub(-4), 16) / 655.36
    for _, process in ipairs(processes) do
      percent = percent - totals.weights[process]
      if percent < 0 then return process end
    end
  end
end

-- Computes the totals from every worker's load, and removes the loads of dead or frozen workers.
local function recount(loads, processes, caller)
  local totals = {
    at = now, workers = 0, next = 0, ready = {used = 0, slots = 0}, lagging = {used = 0, slots = 0},
    weighted = {used = 0, slots = 0}, weights = {},
  }
  local flat, counted = redis.call('HGETALL', loads), {}
  for index = 1, #flat, 2 do
    local process = flat[index]
    local load = process ~= GUARD and cjson.decode(flat[index + 1])
    local alive_until = tonumber(redis.call('ZSCORE', processes, process)) or 0
    if load and (process == caller or alive_until > now and now - load.at < LOAD_TTL_MS) then
      add_load(totals, process, load, 1)
      table.insert(counted, load)
    elseif load then
      redis.call('HDEL', loads, process)
    end
  end
  for _, load in ipairs(counted) do
    if is_next(load, totals) then totals.next = totals.next + 1 end
  end
  return totals
end

-- Stores a worker's load, or removes it if `load` is nil. Returns the totals.
-- A report only adjusts the totals. They are recounted after one millisecond for each worker, so
-- Redis reads at most a thousand loads a second however large the fleet is.
local function report_load(loads, processes, process, load)
  local stored = redis.call('HMGET', loads, TOTALS, process)
  if load then
    redis.call('HSET', loads, process, cjson.encode(load))
  elseif stored[2] then
    redis.call('HDEL', loads, process)
  end
  local totals = stored[1] and cjson.decode(stored[1])
  if totals and math.abs(now - totals.at) < totals.workers then
    if stored[2] then add_load(totals, process, cjson.decode(stored[2]), -1) end
    if load then add_load(totals, process, load, 1) end
  else
    totals = recount(loads, processes, process)
  end
  redis.call('HSET', loads, TOTALS, cjson.encode(totals))
  local is_guarded = (call.layout or 1) > 1
  if is_guarded then redis.call('HSET', loads, GUARD, 'needs layout 2') end
  redis.call('PEXPIRE', loads, is_guarded and GUARD_TTL_MS or LOAD_TTL_MS)
  return totals
end
