// Renders the session list, with its search field and its paging.

import { api, ApiError } from "./api.js";
import { $, closest, element, emptyRow, enable, h, pill, show, tags } from "./dom.js";
import { choose, chosenId, panelEvents } from "./session-panel.js";
import { whyEnded } from "./words.js";

const ROWS = 8;
const COLUMNS = 5;
const SESSION_ID = /^sess_\d+_[0-9a-f]{24}$/;
const TYPING_PAUSE_MS = 150;
// One request scans a limited number of sessions, so a search may need several to find a match.
const MAX_REQUESTS = 10;
const MAX_PAUSE_MS = 30_000;

const search = element("search", HTMLInputElement);
const state = element("state", HTMLSelectElement);

/** @type {string[]} The cursor of each page after the first, up to the current page. */
const cursors = [];
/** @type {SessionPage | null} Null until the current query has a result. */
let page = null;
let latestRequest = 0;
let typingTimer = 0;

/** Resolves with a pause before the next refresh, because a long search loads the gateway. */
export async function refreshList() {
  const [request, began] = [++latestRequest, performance.now()];
  const text = search.value.trim();
  // A whole id names one session, whatever its state.
  const query = { search: text, state: SESSION_ID.test(text) ? "" : state.value, limit: `${ROWS}` };
  let after = cursors.at(-1) ?? "";
  for (let left = MAX_REQUESTS; ; left--) {
    const reply = await api.sessions({ ...query, after });
    if (request !== latestRequest) return 0;
    if (reply instanceof ApiError) {
      // In an outage, keep the rows. The banner says that they are out of date.
      if (!page) show($("sessions"), emptyRow(COLUMNS, reply.message));
      return 0;
    }
    if (reply.sessions.length || !reply.more_after || left === 1) {
      showPage(reply, text);
      return text ? Math.min(5 * (performance.now() - began), MAX_PAUSE_MS) : 0;
    }
    after = reply.more_after;
  }
}

/** @type {(reply: SessionPage, text: string) => void} */
function showPage(reply, text) {
  const isNewQuery = page === null;
  page = reply;
  enable($("next"), page.more_after !== null);
  enable($("previous"), cursors.length > 0);
  const nothing = text ? "No sessions match" : "No sessions";
  const empty = emptyRow(COLUMNS, page.more_after ? "No matches yet. Try the next page." : nothing);
  show($("sessions"), page.sessions.length ? page.sessions.map(row) : empty);
  if (!isNewQuery || !text) return;
  $("sessions").firstElementChild?.scrollIntoView({ block: "nearest" });
  if (page.sessions[0]?.id === text) choose(text, "scroll");
}

/** @param {Summary} session */
function row(session) {
  const { id, gateway, worker, reason } = session;
  const route = `${gateway ?? "no gateway"} → ${worker ?? "waiting for a worker"}`;
  return h(
    "tr",
    { "data-key": id, "aria-current": id === chosenId() },
    h("td", h("button.link", { title: id }, id.slice(0, -16))),
    h("td", pill(session.state)),
    h("td.text", session.model, " ", h("small", session.tenant)),
    h("td.text", reason === null ? route : whyEnded(reason)),
    h("td.text.metadata", tags(session.metadata)),
  );
}

function startQuery() {
  page = null;
  refreshList();
}

$("sessions").addEventListener("click", (click) => {
  const id = closest(click, "tr")?.dataset.key;
  if (id) choose(id, "focus");
});
$("next").addEventListener("click", () => {
  if (!page?.more_after) return;
  cursors.push(page.more_after);
  startQuery();
});
$("previous").addEventListener("click", () => cursors.pop() && startQuery());
$("filters").addEventListener("input", () => {
  state.options[0].text = search.value.trim() ? "Live or ended" : "Live";
  cursors.length = 0;
  page = null;
  latestRequest++;
  clearTimeout(typingTimer);
  typingTimer = setTimeout(refreshList, TYPING_PAUSE_MS);
});
panelEvents.addEventListener("change", () => {
  if (page?.sessions.length) show($("sessions"), page.sessions.map(row));
});
