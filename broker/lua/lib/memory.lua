-- Whether so many more bytes leave Redis below a share of its `maxmemory`.
-- Where INFO is denied there is always room, until Redis itself refuses.
local function has_room(bytes, share)
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then return true end
  local used, limit = info:match('used_memory:(%d+)'), tonumber(info:match('maxmemory:(%d+)'))
  return not limit or limit == 0 or used + bytes < limit * share
end
