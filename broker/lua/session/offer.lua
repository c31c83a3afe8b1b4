#!lua flags=allow-oom
-- Records a worker's load, and returns its fair share of the queued sessions.
-- Keys:     processes, the model's queue, the model's loads
-- Call:     Look. A worker that reports no slots gets no sessions, and its load is removed.
-- Outcomes: ok, with `offer`
--@include call queue_priority loads

local processes, queue, loads = unpack(KEYS)

local MAX_OFFERED = 64
-- How far to look for a weighted worker's sessions, and how long other workers leave them to it.
local MAX_SEARCHED, RESERVED_MS = 256, 400

local free = call.slots - call.used
local load = free > 0 and {
  used = call.used, slots = call.slots, at = now, lagging = call.lagging, weight = call.weight,
}
local totals = report_load(loads, processes, call.process, load)
local ready, lagging, weighted = totals.ready, totals.lagging, totals.weighted

local waiting = redis.call('ZCARD', queue)
local offer = {
  waiting = waiting, moving = waiting > 0 and redis.call('ZCOUNT', queue, '-inf', 0) or 0,
  free = ready.slots - ready.used + lagging.slots - lagging.used + weighted.slots - weighted.used,
  rivals = call.weight and 0 or load and is_next(load, totals) and totals.next or totals.workers,
}
if waiting == 0 or not load then return answer('ok', {offer = offer}) end

-- Returns up to `count` sessions from the place `first` on, for which `is_wanted` is true.
local function queued(first, count, searched, is_wanted)
  local found, chosen = redis.call('ZRANGE', queue, first, first + searched - 1, 'WITHSCORES'), {}
  for index = 1, #found, 2 do
    local session, score = found[index], tonumber(found[index + 1])
    if #chosen < count and is_wanted(session, score, #chosen) then
      table.insert(chosen, {session = session, score = score})
    end
  end
  return chosen
end

local owner_of = weighted_owners(totals)
-- A weighted worker takes other sessions only if no worker without a weight has room.
if call.weight then
  local own = queued(offer.moving, math.min(free, MAX_OFFERED), MAX_SEARCHED,
                     function(session) return owner_of(session) == call.process end)
  if ready.slots > ready.used or #own > 0 and offer.moving == 0 then
    offer.queued = own
    return answer('ok', {offer = offer})
  end
end

local function suspects(latest)
  return redis.call('ZRANGE', queue, '-inf', latest, 'BYSCORE',
                    'LIMIT', 0, math.min(free, MAX_OFFERED))
end
local waiting_suspects = redis.call('ZCOUNT', queue, '-inf', -TAKEOVER_OFFSET)
if waiting_suspects > 0 then
  offer.suspects = suspects(-TAKEOVER_OFFSET)
  offer.overdue_suspects = suspects(now - SUSPECT_OFFSET)
end

-- Other workers do not leave a share of the new sessions for a lagging worker.
local extra = call.weight and weighted or offer.moving > 0 and lagging
    or call.lagging and load or {used = 0, slots = 0}
local used, slots = ready.used + extra.used, ready.slots + extra.slots
local share = math.ceil((used + waiting - waiting_suspects) * call.slots / slots) - call.used
local count = math.min(math.max(share, call.at_least), free, MAX_OFFERED)
if count == 0 then return answer('ok', {offer = offer}) end

-- If every worker were offered the head of the queue, most claims would fail. So each starts at a
-- random place, but only among sessions of the same priority that all have a free slot.
local takeovers = offer.moving - waiting_suspects
local placeable = math.min(takeovers > 0 and takeovers or waiting - waiting_suspects,
                           (call.lagging and 0 or slots - used) - waiting_suspects)
local skipped = (call.random or 0) % (math.max(placeable - count, 0) + 1)
local first = waiting_suspects + skipped
local searched = next(totals.weights) and MAX_SEARCHED or count
offer.queued = queued(first, count, searched, function(session, score, chosen)
  local owner = score > now - RESERVED_MS and owner_of(session)
  if owner and owner ~= call.process then return false end
  -- A new session may not take a slot that a suspect is waiting for.
  return score <= 0 or chosen < offer.free - waiting_suspects
end)
return answer('ok', {offer = offer})
