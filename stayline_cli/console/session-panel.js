// The panel that shows one session, and lets an operator end or purge it.

import { api, ApiError } from "./api.js";
import { confirmed, toast } from "./dialogs.js";
import { $, h, isAction, pill, show, tags } from "./dom.js";
import { showKeptTranscript } from "./kept-transcript.js";
import { showTimeline } from "./timeline.js";
import { showTurns } from "./turns.js";
import { whyEnded } from "./words.js";

/**
 * The panel's parts. Each gets the session at every refresh, or null to clear itself.
 * @type {((session: Session | null) => void)[]}
 */
const PARTS = [showHeader, showTimeline, showTurns, showKeptTranscript];

/** Dispatches "change" when another session, or none, is chosen. */
export const panelEvents = new EventTarget();

const panel = $("detail");

/** @type {string | null} */
let chosen = null;
/** @type {Session | null} */
let shown = null;
let latestRequest = 0;

export function chosenId() {
  return chosen;
}

/**
 * Opens the panel on a session.
 * @param {string} id
 * @param {"scroll" | "focus"} [reveal] Scrolls the panel into view, and "focus" also focuses it.
 */
export async function choose(id, reveal) {
  if (id !== chosen) setChosen(id);
  if (reveal === "focus") panel.focus({ preventScroll: true });
  await refreshPanel();
  if (reveal && id === chosen) panel.scrollIntoView({ block: "nearest" });
}

export async function refreshPanel() {
  if (chosen === null) return;
  const [id, request] = [chosen, ++latestRequest];
  const reply = await api.session(id);
  // An older reply is still better than an empty panel.
  if (id !== chosen || (shown && request !== latestRequest)) return;
  if (!(reply instanceof ApiError)) return render(reply);
  if (reply.status === 404) render(null);
  if (!shown) show($("detail-note"), reply.message);
}

/** @param {string | null} id */
function setChosen(id) {
  chosen = id;
  panel.hidden = id === null;
  show($("detail-id"), id);
  render(null);
  panelEvents.dispatchEvent(new Event("change"));
}

/** @param {Session | null} session */
function render(session) {
  shown = session;
  for (const part of PARTS) part(session);
}

/** @param {Session | null} session */
function showHeader(session) {
  const hasNoAction = !session || Boolean(session.purged_at);
  if (hasNoAction && document.activeElement === $("end")) panel.focus({ preventScroll: true });
  $("end").hidden = hasNoAction;
  show($("end"), session?.state === "ended" ? "Purge" : "End call");
  show($("detail-tags"), session && [pill(session.state), ...tags(session.metadata)]);
  show($("detail-note"), session && explain(session));
}

/** @param {Session} session */
function explain({ state, reason, term, purged_at }) {
  if (state === "queued") return term ? "Waiting for another worker." : "Waiting for a free slot.";
  if (state === "detached") return "Waiting for the caller to reconnect.";
  if (state === "active" || reason === null) return null;
  return `Ended: ${whyEnded(reason)}.${purged_at ? " Its content has been purged." : ""}`;
}

function dismiss() {
  const opener = $("sessions").querySelector("[aria-current] button");
  setChosen(null);
  (opener instanceof HTMLElement ? opener : $("session-list")).focus();
}

/** @param {Session} session */
async function offerToEnd({ id, state }) {
  const purging = h("p", "A purge deletes what was said, and the metadata. It cannot be undone.");
  const choice = await (state === "ended"
    ? confirmed("Purge this session?", [h("p", `${id} has ended.`), purging], { purge: "Purge" })
    : confirmed("End this call?", [h("p", `The caller of ${id} will be cut off.`), purging], {
        purge: "End and purge",
        end: "End call",
      }));
  if (!choice) return;
  const reply = await api.close(id, choice === "purge");
  if (reply instanceof ApiError) return toast(`Could not ${choice} ${id}: ${reply.message}`);
  toast(`${choice === "purge" ? "Purged" : "Ended"} ${id}`);
  await refreshPanel();
}

$("end").addEventListener("click", (click) => shown && isAction(click) && offerToEnd(shown));
$("dismiss").addEventListener("click", dismiss);
panel.addEventListener("keydown", ({ key }) => key === "Escape" && dismiss());
