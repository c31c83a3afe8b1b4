-- What is left of a session after its end: a line for billing, a count and a summary.
--@include outcomes timeline

local ENDS_KEPT = 100000

local function outcome_of(reason)
  for _, outcome in ipairs(OUTCOMES) do
    if reason == outcome then return outcome end
  end
  return reason == lease.close_reason and 'client_close' or 'other'
end

-- A damaged field must not keep a session from ending.
local function object_in(field)
  local ok, object = pcall(cjson.decode, lease[field] or '{}')
  return ok and type(object) == 'table' and object or {}
end

local function seconds(...)
  local sum = 0
  for index = 1, select('#', ...) do sum = sum + (tonumber((select(index, ...))) or 0) end
  return string.format('%.3f', sum)
end

local function bill(outcome)
  local progress = object_in('progress')
  redis.call('XADD', keys.ended, 'MAXLEN', '~', ENDS_KEPT, '*',
             'session', session, 'tenant', lease.tenant, 'model', lease.model, 'outcome', outcome,
             'opened_at', lease.opened_at,
             'duration_seconds', seconds((now - lease.opened_at) / 1000),
             'input_audio_seconds', seconds(progress.heard_seconds),
             'output_audio_seconds', seconds(progress.spoken_seconds, progress.audio_seconds))
  local counted = outcome .. ':' .. lease.model
  redis.call('HSET', keys.totals, counted, (redis.call('HGET', keys.totals, counted) or 0) + 1)
end

local function summarise(outcome)
  redis.call('HSET', keys.summary, 'id', session, 'model', lease.model, 'tenant', lease.tenant,
             'dialect', lease.dialect, 'generation', lease.generation, 'term', lease.term,
             'opened_at', lease.opened_at, 'ended_at', now,
             'reason', lease.reason, 'outcome', outcome,
             'metadata', cjson.encode(object_in('session').metadata or {}),
             'timings', redis.call('HGET', keys.checkpoint, 'timings') or '[]')
  redis.call('PEXPIRE', keys.summary, timeline_ttl_ms())
end
