#!lua
-- Stores a backend's commands and its ack, and returns its next events.
-- Call:     Exchange. The commands are stored only if the backend's `head` is at least `head`.
-- Outcomes: ok (`details` is Exchanged), unknown_session, unknown_backend, fenced, misrouted
--@include call backends backend_events

local MAX_WAITING_COMMANDS = 64
local PAGE_ENTRIES, PAGE_BYTES, FETCH = 256, 256 * 1024, 4

if not lease.state then return answer('unknown_session') end
if lease.purged_at then return answer('ok', {details = {reason = lease.reason}}) end
local backend = read_backend(call.backend)
if not backend then return answer('unknown_backend') end
if backend.owner ~= call.owner then return answer('fenced') end
if call.notify and route.worker ~= lease.worker then return with_lease('misrouted') end

local function store_commands()
  -- Redis has lost earlier commands. The reply's `head` makes the gateway send them again.
  if backend.head < call.head then return end
  for _, command in ipairs(call.commands) do
    local count = tonumber(lease.backend_command_count) or 0
    if count >= MAX_WAITING_COMMANDS then return end
    if command.number > backend.head then
      save({backend_command_count = count + 1})
      redis.call('XADD', keys.backend_commands, '*', 'backend', backend.id,
                 'number', digits(command.number), 'after', lease.commands_head,
                 'body', command.body)
      backend.head = command.number
      backend.client_seq = math.max(backend.client_seq, command.client_seq or 0)
    end
  end
end

local function trim_acknowledged()
  local through = backend.acked
  for _, other in ipairs(live_backends()) do through = math.min(through, other.acked) end
  if through > (tonumber(lease.backend_events_trimmed) or 0) then
    trim_backend_events(keys.lease, keys.backend_events, through)
  end
end

local function read_events(reply)
  local bytes, count = 0, 0
  reply.position, reply.events = call.after, {}
  repeat
    local found = redis.call('XRANGE', keys.backend_events, digits(reply.position + 1), '+',
                             'COUNT', FETCH)
    for _, entry in ipairs(found) do
      local to, body = entry[2][4], entry[2][6]
      reply.position, bytes, count = tonumber(entry[1]:match('%d+')), bytes + #body, count + 1
      if to == 'all' or to == backend.id or to == 'audio' and backend.audio then
        table.insert(reply.events, body)
        reply.last_event = reply.position
      end
    end
    reply.has_more = #found == FETCH
  until not reply.has_more or bytes >= PAGE_BYTES or count >= PAGE_ENTRIES
end

if not lease.ended_at then
  store_commands()
  local has_new_ack = call.acked > backend.acked
  backend.acked = math.max(backend.acked, call.acked)
  save_backend(backend)
  if has_new_ack then trim_acknowledged() end
  if call.notify and lease.worker then notify_of_backends(keys.worker_feed) end
end

local reply = {
  head = backend.head, progress = backend_progress()[backend.id], reason = lease.reason,
  trimmed = tonumber(lease.backend_events_trimmed), worker = lease.worker,
}
if call.wants_session then
  reply.session = redis.call('HGET', keys.checkpoint, 'backend_session') or nil
end
if call.after then read_events(reply) end
if call.leave and backend.head >= call.leave then redis.call('HDEL', keys.backends, backend.id) end
return answer('ok', {details = reply})
