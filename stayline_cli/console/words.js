// Turns codes, counts and times into the words that the page shows.

const END_REASONS = new Map([
  ["client_close", "the caller hung up"],
  ["operator_close", "an operator ended it"],
  ["agent_hangup", "the agent hung up"],
  ["backend_hangup", "a backend hung up"],
  ["hangup", "the agent or a backend hung up"],
  ["abandoned", "the caller left before a worker took the call"],
  ["idle_ttl_expired", "it was idle for too long"],
  ["disconnect_grace_expired", "the caller did not reconnect in time"],
  ["session_expired", "it reached the longest allowed length"],
  ["resource_exhausted", "no slot became free in time"],
  ["worker_unavailable", "no worker took over in time"],
  ["crash_loop", "it crashed or hung its workers"],
  ["input_backpressure", "the model fell behind the input"],
  ["engine_error", "the model failed"],
  ["state_lost", "Redis lost its state"],
  ["internal_error", "Stayline failed"],
  ["displaced", "a new call took its place"],
  ["other", "the model gave a reason of its own"],
  // Only the client reports the reasons below.
  ["connection_failed", "no gateway could be reached"],
  ["redis_unavailable", "Redis could not be reached"],
  ["gateway_draining", "the gateway was draining, and no other took over"],
  ["gateway_overloaded", "the gateways were overloaded"],
  ["session_replaced", "another connection took it over"],
  ["session_resume_expired", "it was too late to resume"],
  ["invalid_resume_token", "the gateway refused to resume it"],
  ["journal_gap", "the missed events were no longer stored"],
]);

/**
 * Says why a call ended. A client or an adapter may give its own reason, which is quoted.
 * @param {string} reason
 */
export function whyEnded(reason) {
  return END_REASONS.get(reason) ?? `the reason given was “${reason}”`;
}

/** @type {(number: number, noun: string) => string} */
export function count(number, noun) {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

/** @param {number | null} milliseconds */
export function duration(milliseconds) {
  if (milliseconds === null) return "–";
  if (milliseconds < 1000) return `${Math.round(milliseconds)} ms`;
  const seconds = milliseconds / 1000;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
}

/** @param {string} time */
export function clock(time) {
  return new Date(time).toLocaleTimeString([], { hourCycle: "h23" });
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}
