-- Runs a group commit's batch of writes, in the format that broker/logs/writes.py produces.
-- Keys:      deadlines; the feeds; then each write's lease and log, followed by the commands log
--            and the checkpoint if the write has a checkpoint, and then by the write's other keys
-- Arguments: Batch; one packed entry for each feed; then each write's fence number, owner,
--            expected reader, first entry number, entry count, own arguments and entries
-- Outcomes:  ok, with `results` for the writes that were not stored
--@include fence feed log

local now_in_digits = digits(now)

-- Returns the result for a write whose fence does not match the lease.
local function fence_result(lease_key, counter, number, owner)
  local holder = HOLDERS[counter]
  local stored = redis.call('HMGET', lease_key, 'state', counter, holder.owner, holder.process)
  local lease = {
    state = stored[1], [counter] = stored[2], [holder.owner] = stored[3],
    [holder.process] = stored[4],
  }
  return {outcome = refusal(lease, {counter = counter, number = tonumber(number), owner = owner})}
end

-- Removes refused writes from a feed entry. Lua cannot unpack an entry that has binary runs, so
-- such an entry gets a `refused` field instead. Processes of layout 1 would not expect that field.
local function without_owners(copies, owners)
  local kept = {}
  for _, copy in ipairs(cmsgpack.unpack(copies)) do
    if not owners[copy.owner] then table.insert(kept, copy) end
  end
  return #kept > 0 and cmsgpack.pack(kept)
end

-- Calls `apply` for each write, and then publishes the feed entries for the logs that grew. `apply`
-- gets the indexes of the write's first key and first entry, its extras, and its `width` arguments.
-- It returns whether the log grew, and a result if it refused the write.
-- The pcall keeps one session's damaged keys from failing the rest of the batch.
local function write_all(apply, width)
  local extras, results, uncopied = {}, {}, nil
  for _, pair in ipairs(call.extras or results) do extras[pair[1]] = pair[2] end
  local index, key, at, last = 0, 2 + call.feeds, 2 + call.feeds, #ARGV
  while at <= last do
    local extra, count = extras[index], tonumber(ARGV[at + 4])
    local ok, has_grown, result =
        pcall(apply, key, at + width, extra, unpack(ARGV, at, at + width - 1))
    if not ok then
      local reason = type(has_grown) == 'table' and has_grown.err or has_grown
      has_grown, result = false, {outcome = 'failed', reason = reason}
    end
    if result then
      result.index = index
      table.insert(results, result)
    end
    if count > 0 and not has_grown then
      uncopied = uncopied or {}
      uncopied[ARGV[at + 1]] = true
    end
    index, key, at = index + 1, key + (extra and extra.keys or 2), at + width + count
  end
  for feed = 2, 1 + call.feeds do
    if not uncopied then
      publish_packed(KEYS[feed], ARGV[feed])
    elseif call.has_runs then
      publish_packed(KEYS[feed], ARGV[feed], 'refused', cmsgpack.pack(uncopied))
    else
      local copies = without_owners(ARGV[feed], uncopied)
      if copies then publish_packed(KEYS[feed], copies) end
    end
  end
  return answer('ok', {results = results})
end
