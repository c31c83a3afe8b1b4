// Refreshes each part of the page on its own timer, so that a slow request delays no other part.

import { api, ApiError } from "./api.js";
import { showFleet } from "./fleet.js";
import { refreshList } from "./session-list.js";
import { refreshPanel } from "./session-panel.js";
import { showFleetReply, showStatus } from "./status.js";
import { offerCalls, refreshCall, setRedisReachable } from "./talk.js";

const REFRESH_MS = 1000;
const SLOW_MS = 4000;

async function refreshStatus() {
  const status = await api.status();
  showStatus(status);
  setRedisReachable(status instanceof ApiError || status.unreachable_shards < status.shards);
}

async function refreshFleet() {
  const slow = new ApiError(0, "The gateway is slow to answer");
  const timer = setTimeout(() => showFleetReply(slow), SLOW_MS);
  const fleet = await api.fleet();
  clearTimeout(timer);
  showFleetReply(fleet);
  if (fleet instanceof ApiError) return;
  showFleet(fleet);
  offerCalls(fleet);
}

/** @param {() => Promise<number | void>} refresh It may resolve with a longer pause, in ms. */
async function repeat(refresh) {
  for (;;) {
    const pause = document.hidden ? 0 : await refresh().catch(reportError);
    await new Promise((resolve) => setTimeout(resolve, Math.max(pause ?? 0, REFRESH_MS)));
  }
}

for (const refresh of [refreshStatus, refreshFleet, refreshList, refreshPanel, refreshCall]) {
  repeat(refresh);
}
