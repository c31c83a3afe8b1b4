// Renders the timeline in the session panel.

import { $, h, show } from "./dom.js";
import { clock, whyEnded } from "./words.js";

/** @param {Session | null} session */
export function showTimeline(session) {
  show($("timeline"), session?.timeline.map(entry));
}

/** @param {Moment} moment */
function entry({ at, event, where, why, generation, term }) {
  const cause = why && (event === "ended" ? whyEnded(why) : why.replaceAll("_", " "));
  return h(
    "li",
    { "data-event": event, title: `generation ${generation}, term ${term}` },
    h("time", { datetime: at }, clock(at), h("small", at.slice(19, 23))),
    h("b", event.replaceAll("_", " ")),
    h("span", where),
    cause && h("span.tag", { title: why }, cause),
  );
}
