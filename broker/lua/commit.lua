#!lua
-- A worker's group commit. For each session, one atomic write behind its fence holds new events,
-- the last command applied, the response's progress, operations, and perhaps a checkpoint.
-- Keys:     deadlines; then for each write: lease, events, commands, checkpoint, the feed of the
--           gateway it expects
-- Call:     Batch of Commit. Commits are numbered within a term, so a repeat changes nothing.
-- Outcomes: for each write: ok, misrouted (with `reader`), gap (with the `wanted` commit),
--           early (its commands are lost, and their gateway may restore them), state_lost,
--           invalid_operation, operation_active, unknown_operation, or a refusal
--@include call batch writers

local FIELDS = {
  'state', 'reason', 'term', 'worker', 'worker_owner', 'gateway', 'commits', 'operations',
  'events_head', 'events_bytes', 'commands_head', 'gateway_owner',
}

-- Returns the set of active operations after the changes, or nil and what is wrong with them.
local function operate(stored, changes)
  local active = stored and cjson.decode(stored) or {}
  for _, change in ipairs(changes) do
    if change.id == '' then return nil, 'invalid_operation' end
    if change.begin and active[change.id] then return nil, 'operation_active' end
    if not change.begin and not active[change.id] then return nil, 'unknown_operation' end
    active[change.id] = change.begin and now or nil
  end
  return active
end

local function save_checkpoint(checkpoint, applied, lease_key, commands, key)
  for name, value in pairs(checkpoint.changed) do redis.call('HSET', key, name, value) end
  for _, name in ipairs(checkpoint.removed) do redis.call('HDEL', key, name) end
  redis.call('HSET', key, 'closing_events', table.concat(checkpoint.closing_events, '\n'))
  redis.call('HSET', lease_key, 'commands_checkpointed', applied)
  if checkpoint.session then redis.call('HSET', lease_key, 'session', checkpoint.session) end
  trim_through(commands, applied)
end

local function has_read_lost_commands(write, lease, lease_key)
  return write.read_from and write.read_from ~= lease.gateway_owner
      and is_rewritten(redis.call('HGET', lease_key, 'command_writers'), write.read or 0,
                       write.read_from)
end

local function commit(write, lease_key, events, commands, checkpoint, feed)
  local lease = read_fields(lease_key, FIELDS)
  local refused = refusal(lease, write.fence)
  if refused then return {outcome = refused, reason = lease.reason} end
  if write.number <= tonumber(lease.commits) then return {outcome = 'ok'} end
  if write.number > lease.commits + 1 then return {outcome = 'gap', wanted = lease.commits + 1} end
  if write.reader ~= lease.gateway then return {outcome = 'misrouted', reader = lease.gateway} end
  local old_head, old_bytes = tonumber(lease.events_head), tonumber(lease.events_bytes)
  if write.first > old_head + 1 or has_read_lost_commands(write, lease, lease_key) then
    return {outcome = 'state_lost'}
  end
  if write.applied > tonumber(lease.commands_head) then
    return {outcome = lease.gateway and 'early' or 'state_lost'}
  end
  local operations
  if write.operations then
    operations, refused = operate(lease.operations, write.operations)
    if refused then return {outcome = refused} end
  end

  local head, bytes = extend(events, old_head, old_bytes, write.first, write.entries,
                             'term', write.fence.number)
  local changes = {'commits', write.number, 'events_head', head, 'events_bytes', bytes,
                   'commands_applied', write.applied, 'progress', write.progress}
  if head > old_head or operations then
    for _, value in ipairs({'active_at', now, 'activity', 'model_output'}) do
      table.insert(changes, value)
    end
  end
  redis.call('HSET', lease_key, unpack(changes))
  if operations and next(operations) then
    redis.call('HSET', lease_key, 'operations', cjson.encode(operations))
  elseif operations then
    redis.call('HDEL', lease_key, 'operations')
  end
  if write.checkpoint then
    save_checkpoint(write.checkpoint, write.applied, lease_key, commands, checkpoint)
  end
  if lease.gateway and head > old_head then copy_to(feed, write, bytes - old_bytes) end
  return {outcome = 'ok'}
end

return write_all(commit, 5)
