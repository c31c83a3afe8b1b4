#!lua flags=allow-oom
-- Stores the layout if there is none yet, and answers with the one that is stored.
-- Keys:     layout
-- Call:     Layout
-- Outcomes: ok, with `layout`
--@include call

redis.call('HSETNX', KEYS[1], 'version', call.version)
redis.call('HSETNX', KEYS[1], 'shards', call.shards)
local stored = redis.call('HMGET', KEYS[1], 'version', 'shards')
return answer('ok', {layout = {version = stored[1], shards = stored[2]}})
