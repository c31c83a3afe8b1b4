-- A copy above this size goes into the feed as a pointer, and the reader fetches it from the log.
local LARGEST_COPY = 128 * 1024

-- Appends the entries that the log lacks. The caller has checked that `first` leaves no gap.
-- Each entry records the bytes before it, so that a backlog is one subtraction.
-- Returns the log's new head and size.
local function extend(log, head, bytes, first, entries, fence_name, fence_number)
  for index = head + 2 - first, #entries do
    head = head + 1
    redis.call('XADD', log, head .. '-0',
               'offset', bytes, fence_name, fence_number, 'body', entries[index])
    bytes = bytes + #entries[index]
  end
  return head, bytes
end

local function trim_through(log, number)
  redis.call('XTRIM', log, 'MINID', (number + 1) .. '-0')
end
