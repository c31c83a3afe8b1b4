#!lua
-- Adds a backend to a live session, or gives an existing backend to the caller's socket.
-- Call:     AttachBackend. With `generation` it is a resume, and a late retry has no effect.
-- Outcomes: ok (`details` is the backend's record), unknown_session, invalid_token, fenced,
--           too_many_backends, misrouted
--@include call backends timeline

local MAX_BACKENDS = 8

if not lease.state or lease.purged_at then return answer('unknown_session') end
if misrouted() then return with_lease('misrouted') end

local others = #live_backends()
local backend = read_backend(call.backend)
local is_retry = backend and backend.owner == call.owner
if call.generation then
  if not backend or backend.token ~= call.token then return answer('invalid_token') end
  if not is_retry and backend.generation ~= call.generation then return answer('fenced') end
elseif lease.ended_at then
  return answer('unknown_session')
elseif not backend then
  if others >= MAX_BACKENDS then return answer('too_many_backends') end
  backend = {
    id = call.backend, token = call.token, audio = call.audio or false,
    generation = 0, head = 0, client_seq = 0, acked = 0,
  }
elseif not is_retry then
  return answer('fenced')
end

if not is_retry then
  backend.generation, backend.owner, backend.gateway = backend.generation + 1, call.owner, call.gateway
  save({has_backends = 1})
  add_to_timeline(call.generation and 'backend_resumed' or 'backend_joined', call.gateway)
end
save_backend(backend)
if lease.worker then notify_of_backends(keys.worker_feed) end
return with_lease('ok', {details = backend})
