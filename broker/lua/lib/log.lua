-- Redis would format a number as a float, which takes longer than the command that it is for.
local function digits(number)
  return string.format('%d', number)
end

-- Appends those of `entries[from..to]` that the log lacks. The caller has checked that `first`
-- leaves no gap. Each entry records the bytes before it, so that a backlog is one subtraction.
-- Returns the log's new head and size.
local function extend(log, head, bytes, fence_name, fence_number, first, entries, from, to)
  for index = from + head + 1 - first, to do
    head = digits(head + 1)
    redis.call('XADD', log, head,
               'offset', bytes, fence_name, fence_number, 'body', entries[index])
    bytes = digits(bytes + #entries[index])
  end
  return head, bytes
end

local function trim_through(log, number)
  redis.call('XTRIM', log, 'MINID', digits(number + 1))
end
