// Drains a gateway or a worker, after saying what will happen to its calls.

import { api, ApiError } from "./api.js";
import { confirmed, toast } from "./dialogs.js";
import { h } from "./dom.js";
import { count } from "./words.js";

/**
 * @param {string} role
 * @param {string} name
 * @param {boolean} servesThisPage
 */
export async function offerDrain(role, name, servesThisPage) {
  const preview = await api.previewDrain(role, name);
  if (preview instanceof ApiError) return toast(`Cannot drain ${name}: ${preview.message}`);
  const effects = role === "worker" ? ofWorker(preview) : ofGateway(preview);
  if (servesThisPage) effects.push(warning("It serves this page, so the console will stop too."));
  if (!(await confirmed(`Drain ${name}?`, effects, { drain: "Drain" }))) return;
  const reply = await api.drain(role, name);
  toast(`${name}: ${reply instanceof ApiError ? reply.message : reply.detail}`);
}

/** @param {DrainPreview} preview */
function ofWorker({ sessions, others, free_slots }) {
  const moving = Math.min(sessions, free_slots ?? 0);
  const staying = sessions - moving;
  return [
    h("p", "The worker stops taking calls, and exits when it has none."),
    moving > 0 && h("p", `${count(moving, "call")} will move to another worker.`),
    !others &&
      warning("This is the last serving worker of its model. New calls to that model will fail."),
    staying > 0 &&
      warning(
        `No other worker has a slot for ${count(staying, "call")}. Unless a slot becomes free, ` +
          "each such call goes silent at the drain timeout, and ends at the takeover timeout.",
      ),
  ].filter((paragraph) => paragraph !== false);
}

/** @param {DrainPreview} preview */
function ofGateway({ sessions, others, cannot_resume }) {
  const staying = cannot_resume ?? 0;
  const asked = Math.max(sessions - staying, 0);
  return [
    h("p", "The gateway stops taking calls, and exits when it has none."),
    !others && warning("This is the last serving gateway. Nobody will be able to call."),
    asked > 0 &&
      (others
        ? h("p", `${count(asked, "call")} will be asked to resume on another gateway.`)
        : warning(
            `${count(asked, "call")} will be disconnected now, and will end unless another ` +
              "gateway starts in time.",
          )),
    staying > 0 &&
      warning(
        `${count(staying, "call")} cannot resume, and will be cut off at the drain timeout.`,
      ),
  ].filter((paragraph) => paragraph !== false);
}

/** @param {string} text */
function warning(text) {
  return h("p.warning", text);
}
