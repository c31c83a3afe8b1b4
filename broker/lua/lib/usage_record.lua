-- Writes what outlasts a session: a billing record, a webhook, a count of its outcome and a summary.
--@include outcomes timeline webhooks

local MAX_USAGE_RECORDS = 100000
local MAX_FIRST_COMMAND_BYTES = 65536
-- This bounds the memory of the billing records, because callers choose their metadata.
local MAX_USAGE_METADATA_BYTES = 1024

local function outcome_of(reason)
  if lease.hung_up then return 'hangup' end
  if reason == lease.close_reason then return 'client_close' end
  for _, outcome in ipairs(OUTCOMES) do
    if reason == outcome then return outcome end
  end
  return 'other'
end

-- A damaged field must not keep a session from ending.
local function as_table(value)
  return type(value) == 'table' and value or {}
end

local function decode_object(json)
  return as_table(select(2, pcall(cjson.decode, json or '{}')))
end

-- If no worker took the session, its metadata is only in its first command and is not validated.
local function metadata()
  if lease.session then return decode_object(lease.session).metadata or {} end
  local first, found = redis.call('XRANGE', keys.commands, 1, 1)[1], {}
  local body = first and first[2][6] or ''
  if #body > MAX_FIRST_COMMAND_BYTES then return found end
  for name, value in pairs(as_table(as_table(decode_object(body).session).metadata)) do
    if type(name) == 'string' and type(value) == 'string' then found[name] = value end
  end
  return found
end

local function sum_seconds(...)
  local sum = 0
  for index = 1, select('#', ...) do sum = sum + (tonumber((select(index, ...))) or 0) end
  return string.format('%.3f', sum)
end

-- Returns the entries that fit in a billing record, shortest first.
local function usage_metadata()
  local all, names, kept, bytes = as_table(metadata()), {}, {}, 0
  for name in pairs(all) do table.insert(names, name) end
  local function size(name) return #tostring(name) + #tostring(all[name]) end
  table.sort(names, function(a, b) return size(a) < size(b) end)
  for _, name in ipairs(names) do
    bytes = bytes + size(name)
    if bytes <= MAX_USAGE_METADATA_BYTES then kept[name] = all[name] end
  end
  return cjson.encode(kept)
end

local function add_usage_record(...)
  local id = redis.call('XADD', keys.ended, 'MAXLEN', '~', MAX_USAGE_RECORDS, '*', ...)
  redis.call('HSET', keys.summary, 'usage_record', id)
end

local function record_usage(outcome)
  local progress = decode_object(lease.progress)
  local earlier = as_table(decode_object(redis.call('HGET', keys.checkpoint, 'turn')).usage)
  local function tokens(name)
    return string.format('%d', (tonumber(earlier[name]) or 0) + (tonumber(progress[name]) or 0))
  end
  local usage = {
    'session', session, 'tenant', lease.tenant, 'model', lease.model, 'outcome', outcome,
    'opened_at', lease.opened_at,
    'duration_seconds', sum_seconds((now - lease.opened_at) / 1000),
    'input_audio_seconds', sum_seconds(progress.heard_seconds),
    'output_audio_seconds', sum_seconds(progress.spoken_seconds, progress.audio_seconds),
    'input_tokens', tokens('input_tokens'), 'output_tokens', tokens('output_tokens'),
  }
  if lease.started_at then
    queue_webhook(keys.webhooks, keys.webhook_schedule, keys.totals,
                  'type', 'session.ended', unpack(usage))
  end
  table.insert(usage, 'metadata')
  table.insert(usage, usage_metadata())
  -- A pool session's work is billed in the record of its call.
  if lease.dialect ~= 'pool' then add_usage_record(unpack(usage)) end
  local counted = outcome .. ':' .. lease.model
  redis.call('HSET', keys.totals, counted, (redis.call('HGET', keys.totals, counted) or 0) + 1)
end

local function write_summary(outcome)
  redis.call('HSET', keys.summary, 'id', session, 'model', lease.model, 'tenant', lease.tenant,
             'dialect', lease.dialect, 'generation', lease.generation, 'term', lease.term,
             'opened_at', lease.opened_at, 'ended_at', now,
             'reason', lease.reason, 'outcome', outcome,
             'metadata', cjson.encode(metadata()),
             'timings', redis.call('HGET', keys.checkpoint, 'timings') or '[]')
  redis.call('PEXPIRE', keys.summary, lease.timeline_ttl_ms)
end
