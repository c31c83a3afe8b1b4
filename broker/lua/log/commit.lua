#!lua
-- Stores a worker's batch of commits. For each session, checks the term and stores the new events,
-- the last command applied, the response's progress, operations, and any checkpoint, lines of the
-- transcript and events for backends.
-- Call:     a batch of Commit. Commits are numbered within a term, so a repeat changes nothing.
-- Results:  misrouted (with `reader`), gap (with the `wanted` commit), early (Redis lost commands
--           that the worker has applied, and the gateway may resend them), state_lost,
--           invalid_operation, operation_active, unknown_operation, or the fence's refusal
--@include call batch writers backend_events webhooks

local MAX_UNPACKED = 1000

-- Returns the set of active operations after the changes, or nil and the reason for refusing.
local function apply_operations(lease_key, changes)
  local active = cjson.decode(redis.call('HGET', lease_key, 'operations') or '{}')
  for _, change in ipairs(changes) do
    if change.id == '' then return nil, 'invalid_operation' end
    if change.begin and active[change.id] then return nil, 'operation_active' end
    if not change.begin and not active[change.id] then return nil, 'unknown_operation' end
    active[change.id] = change.begin and now or nil
  end
  return active
end

local function save_operations(lease_key, active)
  if next(active) then return redis.call('HSET', lease_key, 'operations', cjson.encode(active)) end
  redis.call('HDEL', lease_key, 'operations')
end

-- Runs a command with a list of arguments, in parts that `unpack` can handle.
local function call_with_list(run, command, key, list)
  for at = 1, #list, MAX_UNPACKED do
    run(command, key, unpack(list, at, math.min(at + MAX_UNPACKED - 1, #list)))
  end
end

local function save_checkpoint(checkpoint, applied, lease_key, commands, key)
  for name, value in pairs(checkpoint.changed) do redis.call('HSET', key, name, value) end
  call_with_list(redis.call, 'HDEL', key, checkpoint.removed)
  redis.call('HSET', lease_key, 'commands_checkpointed', applied)
  if checkpoint.session then redis.call('HSET', lease_key, 'session', checkpoint.session) end
  if checkpoint.caller_session then
    redis.call('HSET', lease_key, 'caller_session', checkpoint.caller_session)
  end
  trim_through(commands, checkpoint.trim_through)
  -- If an ACL denies XDEL, these entries stay until the log is trimmed past them.
  call_with_list(redis.pcall, 'XDEL', commands, checkpoint.deleted)
end

local function save_record(record, lease_key, transcript, backend_events, webhooks, schedule, totals)
  for name, line in pairs(record.transcript or {}) do redis.call('HSET', transcript, name, line) end
  if record.backend_events then
    extend_backend_events(lease_key, backend_events, record.backend_events)
  end
  if record.starts and redis.call('HSETNX', lease_key, 'started_at', now) == 1 then
    local id, tenant, model = unpack(redis.call('HMGET', lease_key, 'id', 'tenant', 'model'))
    queue_webhook(webhooks, schedule, totals,
                  'type', 'session.started', 'session', id, 'tenant', tenant, 'model', model)
  end
end

local function has_read_lost_commands(lease_key, gateway_owner, read, read_from)
  return read_from ~= gateway_owner and read_from ~= ''
      and is_rewritten(redis.call('HGET', lease_key, 'command_writers'), tonumber(read), read_from)
end

local function commit(key_at, entry_at, extras, term, owner, reader, first, count,
                      number, applied, progress, read, read_from)
  local lease_key, events = KEYS[key_at], KEYS[key_at + 1]
  local stored_term, stored_owner, worker, gateway, gateway_owner, commits, old_head, old_bytes,
        commands_head, old_applied = unpack(redis.call(
    'HMGET', lease_key, 'term', 'worker_owner', 'worker', 'gateway', 'gateway_owner', 'commits',
    'events_head', 'events_bytes', 'commands_head', 'commands_applied'))
  if term ~= stored_term or owner ~= stored_owner or not worker then
    return false, fence_result(lease_key, 'term', term, owner)
  end
  local ahead = number - commits
  if ahead < 1 then return false end
  if ahead > 1 then return false, {outcome = 'gap', wanted = commits + 1} end
  if reader ~= (gateway or '') then
    return false, {outcome = 'misrouted', reader = gateway or nil}
  end
  if first - old_head > 1 or has_read_lost_commands(lease_key, gateway_owner, read, read_from) then
    return false, {outcome = 'state_lost'}
  end
  if applied ~= commands_head and applied - commands_head > 0 then
    return false, {outcome = gateway and 'early' or 'state_lost'}
  end
  local operations, refused
  if extras and extras.operations then
    operations, refused = apply_operations(lease_key, extras.operations)
    if refused then return false, {outcome = refused} end
  end

  -- A new worker that is replaying commands must not lower `commands_applied`.
  local furthest = applied - old_applied < 0 and old_applied or applied
  local head, bytes = extend(events, old_head, old_bytes, 'term', term, first,
                             ARGV, entry_at, entry_at + count - 1)
  if head ~= old_head or operations then
    redis.call('HSET', lease_key, 'commits', number, 'commands_applied', furthest,
               'progress', progress, 'events_head', head, 'events_bytes', bytes,
               'active_at', now_in_digits, 'activity', 'model_output')
  else
    redis.call('HSET', lease_key, 'commits', number, 'commands_applied', furthest,
               'progress', progress)
  end
  if operations then save_operations(lease_key, operations) end
  if extras and extras.unseen and head ~= old_head then
    redis.call('HSETNX', lease_key, 'events_unseen', digits(old_head + 1))
  end
  if extras and extras.checkpoint then
    save_checkpoint(extras.checkpoint, applied, lease_key, KEYS[key_at + 2], KEYS[key_at + 3])
  end
  if extras and extras.record then
    local last_key = key_at + extras.keys - 1
    save_record(extras.record, lease_key, unpack(KEYS, last_key - 4, last_key))
  end
  return head ~= old_head
end

local ARGUMENTS_PER_WRITE = 10
return write_all(commit, ARGUMENTS_PER_WRITE)
