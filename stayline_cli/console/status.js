// Says whether the page's data is live, and names the cause if it is not.

import { ApiError, reachable } from "./api.js";
import { $, h, pill, show } from "./dom.js";

/** @type {Status | ApiError | null} */
let status = null;
/** @type {Fleet | null} The latest data. */
let fleet = null;
/** @type {ApiError | null} */
let fleetError = null;

/** @param {Status | ApiError} reply */
export function showStatus(reply) {
  status = reply;
  render();
}

/** @param {Fleet | ApiError} reply */
export function showFleetReply(reply) {
  fleetError = reply instanceof ApiError ? reply : null;
  if (!(reply instanceof ApiError)) fleet = reply;
  render();
}

/** @returns {{ state: string, cause: string, links?: HTMLElement[] } | null} */
function findProblem() {
  if (status instanceof ApiError) {
    if (status.status === 401) {
      return { state: "wrong token", cause: "The admin token is wrong. Reload to enter it again" };
    }
    const state = status.status ? "unavailable" : "gateway unreachable";
    return { state, cause: status.message, links: otherConsoles() };
  }
  if (status?.unreachable_shards) {
    const { here, shards, unreachable_shards: lost } = status;
    const what = lost < shards ? `${lost} of the ${shards} Redis shards` : "Redis";
    return { state: "Redis unreachable", cause: `${here} cannot reach ${what}` };
  }
  return fleetError && { state: "stale", cause: fleetError.message };
}

function otherConsoles() {
  return (fleet?.gateways ?? []).flatMap(({ name, admin }) =>
    admin?.startsWith("http://") && name !== fleet?.here
      ? h("a", { href: reachable(admin) }, name)
      : [],
  );
}

function render() {
  const problem = findProblem();
  const state = problem ? h("span.pill.bad", problem.state) : pill(fleet ? "live" : "loading");
  show($("status"), h("span", fleet?.here), state);
  if (!problem) return show($("banner"));
  const { cause, links = [] } = problem;
  const age = fleet ? " The data below is out of date." : "";
  show($("banner"), `${cause}.${age}`, links.length > 0 && " Try", links);
}
