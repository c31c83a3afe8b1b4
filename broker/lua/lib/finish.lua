-- Ends a session: appends its last events, increases both fences, and deletes or expires its keys.
--@include log writers usage_record

-- Keep an ended lease at least this long, so that a busy holder sees the end and not `state_lost`.
local MIN_KEPT_MS = 5000

local function closing_event(event_type, reason, retryable)
  -- The GA protocol has no closing event, so a GA client gets an error unless it asked to close.
  if lease.dialect == 'ga' and not lease.closing_at then
    return {type = 'error', event_id = 'evt_end', error = {
      type = event_type == 'session.expired' and 'invalid_request_error' or 'server_error',
      code = reason, message = 'The session has ended: ' .. reason, retryable = retryable,
    }}
  end
  return {
    type = event_type, event_id = 'evt_end', session_id = session,
    reason = reason, retryable = retryable,
  }
end

-- Returns the open response's transcript and text, which the checkpoint holds in parts.
local function response_words()
  local transcript, text = {}, {}
  while true do
    local stored = redis.call('HGET', keys.checkpoint, 'words:' .. #text)
    if not stored then return table.concat(transcript), table.concat(text) end
    local part = decode_object(stored)
    table.insert(transcript, tostring(part[1]))
    table.insert(text, tostring(part[2]))
  end
end

-- Returns the events that close the open response. In them, the bytes 1 and 2 stand for the
-- response's transcript and text. The bytes 3, 4 and 5 stand for its input, output and total
-- tokens, which the lease holds.
local function response_closing_events(transcript, text)
  local events = redis.call('HGET', keys.checkpoint, 'closing_events') or ''
  local progress = decode_object(lease.progress)
  local input, output = tonumber(progress.input_tokens) or 0, tonumber(progress.output_tokens) or 0
  return events:gsub('[\1-\5]', {
    ['\3'] = string.format('%d', input), ['\4'] = string.format('%d', output),
    ['\5'] = string.format('%d', input + output),
    ['\1'] = cjson.encode(transcript), ['\2'] = cjson.encode(text),
  })
end

local function close_transcript(reason, words)
  if not lease.transcript_ttl_ms or redis.call('EXISTS', keys.transcript) == 0 then return end
  if words ~= '' then
    redis.call('HSETNX', keys.transcript, 'last',
               cjson.encode({role = 'assistant', text = words, incomplete = true}))
  end
  redis.call('HSET', keys.transcript, 'reason', reason)
  redis.call('PEXPIRE', keys.transcript, lease.transcript_ttl_ms)
end

local function finish(event_type, reason, retryable, options)
  local last_events, transcript, text = {}, response_words()
  for event in response_closing_events(transcript, text):gmatch('[^\n]+') do
    table.insert(last_events, event)
  end
  -- GA clients take any error for a failure, so after a hang-up they get only the socket's close.
  if not (lease.hung_up and lease.dialect == 'ga' and not lease.closing_at) then
    table.insert(last_events, cjson.encode(closing_event(event_type, reason, retryable)))
  end
  -- Number the events now. Their numbers were not known when the checkpoint stored them.
  local head = tonumber(lease.events_head)
  for index, event in ipairs(last_events) do
    last_events[index] = '{"server_event_seq":' .. (head + index) .. ',' .. event:sub(2)
  end
  local events_head, events_bytes = extend(
    keys.events, head, lease.events_bytes, 'term', lease.term + 1, head + 1,
    last_events, 1, #last_events)
  if options and options.copy_to_feed and lease.gateway then
    local owner = writer_of(lease.event_writers, head)
    publish(keys.gateway_feed,
            {{session = session, first = head + 1, entries = last_events, owner = owner}})
  end

  local outcome = outcome_of(reason)
  local ended_by = call.fence and lease[HOLDERS[call.fence.counter].process] or call.process
  record_usage(outcome)
  notify('gateway')
  notify('worker')
  remove_holding(lease.gateway)
  remove_holding(lease.worker)
  save({
    ended_at = now, reason = reason, generation = lease.generation + 1, term = lease.term + 1,
    gateway = false, worker = false, operations = false, progress = false,
    events_head = events_head, events_bytes = events_bytes,
    event_writers = with_writer(lease.event_writers, head + 1, 'end'),
    events_unseen = lease.events_unseen or head + 1,
  })
  add_to_timeline('ended', ended_by, outcome)
  write_summary(outcome)
  close_transcript(reason, transcript ~= '' and transcript or text)
  redis.call('ZREM', keys.deadlines, session)
  redis.call('ZREM', keys.queue, session)
  redis.call('ZREM', keys.tenancies, lease.tenant .. '/' .. session)
  redis.call('UNLINK', keys.commands, keys.checkpoint, keys.cache)
  local kept_ms = math.max(lease.disconnect_grace_ms, MIN_KEPT_MS)
  redis.call('PEXPIRE', keys.lease, kept_ms)
  redis.call('PEXPIRE', keys.events, kept_ms)
  -- A failover can lose a backend's join, while the worker goes on writing events for it.
  if lease.has_backends or lease.backend_events_bytes then
    redis.call('UNLINK', keys.backend_commands)
    redis.call('PEXPIRE', keys.backends, kept_ms)
    redis.call('PEXPIRE', keys.backend_events, kept_ms)
  end
end
