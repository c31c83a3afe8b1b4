-- The reader trims its own feed. The cap only bounds the feed of a reader that has stopped.
local FEED_CAP = '1024'

-- `0-*` numbers the entries one after another, so that the reader can see a hole.
-- NOMKSTREAM keeps a write from reviving the feed of a process that is gone.
local function publish_packed(feed, copies)
  redis.call('XADD', feed, 'NOMKSTREAM', 'MAXLEN', '~', FEED_CAP, '0-*', 'copies', copies)
end

local function publish(feed, copies)
  publish_packed(feed, cmsgpack.pack(copies))
end
