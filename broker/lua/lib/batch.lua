--@include fence feed log

local copies_by_feed = {}

local function copy_to(feed, write, bytes)
  local copy = {session = write.session, writer = write.writer, owner = write.fence.owner}
  if write.writer then copy.fence = write.fence.number end
  if bytes <= LARGEST_COPY then copy.first, copy.entries = write.first, write.entries end
  copies_by_feed[feed] = copies_by_feed[feed] or {}
  table.insert(copies_by_feed[feed], copy)
end

local function read_fields(key, names)
  local values, fields = redis.call('HMGET', key, unpack(names)), {}
  for index, name in ipairs(names) do fields[name] = values[index] or nil end
  return fields
end

-- Applies each write with its own `width` keys, which follow the first key, and answers with a
-- result for each. One session's damaged keys must not fail its neighbours, hence the pcall.
local function write_all(apply, width)
  local results = {}
  for index, write in ipairs(call.writes) do
    local from = 2 + (index - 1) * width
    local ok, result = pcall(apply, write, unpack(KEYS, from, from + width - 1))
    if not ok then
      result = {outcome = 'failed', reason = type(result) == 'table' and result.err or result}
    end
    results[index] = result
  end
  for feed, copies in pairs(copies_by_feed) do
    copies[1].stored_at = clock[1] + clock[2] / 1e6
    publish(feed, copies)
  end
  return answer('ok', {results = results})
end
