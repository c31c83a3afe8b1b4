#!lua flags=allow-oom
-- Ends a session. If it has already ended, the first reason is kept.
-- Call:     End. A lease holder passes its fence, and an operator passes none.
-- Outcomes: ok (also if already ended), unknown_session, gap, misrouted, or the fence's refusal;
--           with `displace`: ok (this call ended the session), not_due, misrouted
--@include call lease finish

-- Ends a detached session whose client never showed that it resumes, to make room for a new call.
local function displace(request)
  if lease.displaced_by == request.owner then return answer_retry('ok') end
  if displaceable_entry() ~= request.entry then
    redis.call('ZREM', keys.displaceable, request.entry)
    return answer('not_due')
  end
  if request.for_slot then
    local worker = lease.worker and redis.call('HGET', keys.fleet, lease.worker)
    if not worker or cjson.decode(worker).state ~= 'serving' then return answer('not_due') end
  end
  if misrouted() then return with_lease('misrouted') end
  finish('session.expired', call.reason)
  save({displaced_by = request.owner})
  return with_lease('ok')
end

if call.displace then return displace(call.displace) end
if not lease.state then return answer('unknown_session') end
if lease.state == 'ended' then return with_lease('ok') end
local refused = call.fence and refusal(lease, call.fence)
if refused then return with_lease(refused) end
if call.fence and has_lost_writes(lease, call.fence, call.written) then return answer('gap') end
if misrouted() then return with_lease('misrouted') end

if call.hangup then save({hung_up = 1}) end
finish('session.closed', call.reason, call.retryable)
return with_lease('ok')
