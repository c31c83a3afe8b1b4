// Renders the transcript that Redis keeps of a session, in the session panel.

import { api, ApiError } from "./api.js";
import { $, h, show } from "./dom.js";

const list = $("detail-transcript");
let latestRequest = 0;

/** @param {Session | null} session */
export async function showKeptTranscript(session) {
  const request = ++latestRequest;
  const reply = session && (await api.transcript(session.id));
  if (request !== latestRequest || reply instanceof ApiError) return;
  list.hidden = !reply;
  if (!reply) return show(list);
  if (reply.lines?.length) return show(list, reply.lines.map(entry));
  const none = "No transcript is kept. To keep transcripts, start gateways with --transcript-ttl.";
  show(list, h("p.notice.plain", reply.lines ? "Nothing has been said." : none));
}

/** @param {Line} line */
function entry({ role, text, generated, incomplete, name, arguments: input }) {
  if (name) return h("p.notice.plain", h("bdi", `Tool call: ${name}(${input})`));
  if (role === "tool") return h("p.notice.plain", h("bdi", `Tool result: ${text}`));
  if (role === "system") return h("p.notice.plain", h("bdi", `System: ${text}`));
  const speaker = role === "user" ? "caller" : "model";
  return h(
    `div.bubble.${speaker}`,
    h("span.spoken", `${speaker}:`),
    text ? h("p", { dir: "auto" }, text) : h("small", "no words"),
    role === "assistant" && (incomplete || Boolean(generated)) && h("small", "cut short"),
  );
}
