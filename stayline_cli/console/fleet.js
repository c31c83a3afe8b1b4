// Renders the totals, the gateway table and the worker table.

import { $, closest, emptyRow, h, isAction, pill, show } from "./dom.js";
import { offerDrain } from "./drain.js";
import { count, duration } from "./words.js";

/** @param {Fleet} fleet */
export function showFleet({ here, gateways, workers, models }) {
  // A pool's sessions belong to calls that are already counted.
  const called = models.filter((model) => !model.is_pool);
  /** @param {(model: ModelCensus) => number} figure */
  const total = (figure) => called.reduce((sum, model) => sum + figure(model), 0);
  const active = total((model) => model.sessions.active);
  const detached = total((model) => model.sessions.detached);
  const queued = total((model) => model.sessions.queued);
  const slots = total((model) => model.slots);
  const share = slots ? `${Math.round((100 * (active + detached)) / slots)}%` : "–";
  const wait = Math.max(0, ...called.map((model) => model.longest_wait_ms));
  show(
    $("totals"),
    tile("Active calls", active, `on ${count(called.length, "model")}`),
    tile("Detached", detached, "waiting for their client", detached > 0),
    tile("Queued", queued, queued ? `for up to ${duration(wait)}` : "queue is empty", queued > 0),
    tile("Slots in use", share, `${active + detached} of ${slots}`),
  );
  show(
    $("gateways"),
    gateways.map((gateway) =>
      h(
        "tr",
        { "data-key": gateway.name },
        h("th", gateway.name, gateway.name === here && h("small", "this console")),
        h("td", pill(gateway.state)),
        h("td.number", gateway.sessions),
        drainButton("gateway", gateway, gateway.name === here),
      ),
    ),
  );
  const unserved = models.filter(({ model }) => !workers.some((one) => one.model === model));
  show(
    $("workers"),
    workers.map((worker) =>
      h(
        "tr",
        { "data-key": worker.name },
        h("th", worker.name, h("small", whatRuns(worker))),
        h("td", pill(worker.state)),
        h(
          "td.number",
          h("progress", { max: worker.slots, value: worker.used, "aria-hidden": true }),
          `${worker.used}/${worker.slots}`,
        ),
        drainButton("worker", worker),
      ),
    ),
    unserved.map(({ model }) => emptyRow(4, `No worker serves ${model}`)),
    !models.length && emptyRow(4, "No worker has started yet"),
  );
}

/** @param {WorkerMember} worker */
function whatRuns({ model, adapter_version, weight }) {
  const share = weight !== null && `${weight}% of new calls`;
  return [model, adapter_version, share].filter(Boolean).join(" · ");
}

/**
 * @param {string} name
 * @param {string | number} figure
 * @param {string} detail
 */
function tile(name, figure, detail, needsAttention = false) {
  return h(
    needsAttention ? "div.tile.attention" : "div.tile",
    h("h3", name),
    h("strong", figure),
    h("small", detail),
  );
}

/**
 * @param {string} role
 * @param {Member} member
 */
function drainButton(role, { name, state }, servesThisPage = false) {
  const attributes = {
    "data-role": role,
    "data-name": name,
    "data-here": servesThisPage,
    "aria-label": `Drain ${name}`,
    "aria-disabled": state === "draining",
  };
  return h("td.action", h("button.quiet", attributes, "Drain"));
}

$("processes").addEventListener("click", (click) => {
  const { role, name, here } = closest(click, "button")?.dataset ?? {};
  if (role && name && isAction(click)) offerDrain(role, name, Boolean(here));
});
