-- Reads and writes the records of a session's backends.
--@include lease outage

local function read_backend(id)
  local stored = redis.call('HGET', keys.backends, id)
  return stored and cjson.decode(stored)
end

-- Returns the backends' records, after removing those that did not resume in time.
local function live_backends()
  local flat, found = redis.call('HGETALL', keys.backends), {}
  local outage_end = back_at(keys.shard)
  for index = 1, #flat, 2 do
    local backend = cjson.decode(flat[index + 1])
    if now < math.max(backend.seen_at, outage_end) + lease.disconnect_grace_ms then
      table.insert(found, backend)
    else
      redis.call('HDEL', keys.backends, backend.id)
    end
  end
  return found
end

local function save_backend(backend)
  backend.seen_at = now
  redis.call('HSET', keys.backends, backend.id, cjson.encode(backend))
end

-- Returns what the worker's last checkpoint says about each backend, by id.
local function backend_progress()
  return cjson.decode(redis.call('HGET', keys.checkpoint, 'backends') or '{}')
end

local function notify_of_backends(feed)
  publish(feed, {{session = session, backends = true}})
end
