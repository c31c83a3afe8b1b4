#!lua flags=allow-oom
-- Returns a session's backends, and those of their commands that the worker does not have yet.
-- It also deletes the commands whose effect is in the checkpoint.
-- Call:     ReadCommands
-- Outcomes: ok (`details` is Waiting), or the fence's refusal
--@include call backends

local PAGE_BYTES = 2 ^ 20

local refused = refusal(lease, call.fence)
if refused then return answer(refused) end

local progress, start, bytes = backend_progress(), '-', 0
local reply = {backends = live_backends(), commands = {}, senders = {}}
while true do
  local entry = redis.call('XRANGE', keys.backend_commands, start, '+', 'COUNT', 1)[1]
  if not entry then break end
  local id, number, after, body = entry[2][2], tonumber(entry[2][4]), entry[2][6], entry[2][8]
  start = '(' .. entry[1]
  if progress[id] and number <= (progress[id].applied or 0) then
    -- An ACL that denies XDEL must not end the call. Its backends' commands then fill the queue.
    if redis.pcall('XDEL', keys.backend_commands, entry[1]) == 1 then
      save({backend_command_count = lease.backend_command_count - 1})
    end
  else
    table.insert(reply.senders, id)
    if number > (call.known[id] or 0) then
      reply.has_more = bytes >= PAGE_BYTES
      if reply.has_more then break end
      table.insert(reply.commands,
                   {backend = id, number = number, after = tonumber(after), body = body})
      bytes = bytes + #body
    end
  end
end
return answer('ok', {details = reply})
