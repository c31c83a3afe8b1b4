// Renders the table of turn timings in the session panel.

import { $, emptyRow, h, pill, show } from "./dom.js";
import { clock, duration } from "./words.js";

/**
 * The table's columns, in order. The headings and the rows are both built from this list.
 * @type {{ heading: string, isNumber?: boolean, cell: (turn: Turn) => Node | string }[]}
 */
const COLUMNS = [
  { heading: "Turn", cell: (turn) => clock(turn.at) },
  {
    heading: "Silence",
    isNumber: true,
    cell: (turn) => duration(turn.speech_end_ms && -turn.speech_end_ms),
  },
  { heading: "Transcript", isNumber: true, cell: (turn) => duration(turn.transcript_ms) },
  { heading: "First token", isNumber: true, cell: (turn) => duration(turn.first_token_ms) },
  {
    heading: "Latency",
    isNumber: true,
    cell: (turn) => duration(turn.first_audio_ms ?? turn.first_output_ms),
  },
  { heading: "Duration", isNumber: true, cell: (turn) => duration(turn.done_ms) },
  { heading: "Status", cell: (turn) => pill(turn.status ?? "running") },
];

/** @param {Session | null} session */
export function showTurns(session) {
  const headings = COLUMNS.map(({ heading, isNumber }) => h(isNumber ? "th.number" : "th", heading));
  show($("turn-headings"), session && h("tr", headings));
  const isEmpty = session?.turns.length === 0;
  show($("turns"), isEmpty ? emptyRow(COLUMNS.length, "No turns") : session?.turns.map(row));
}

/** @param {Turn} turn */
function row(turn) {
  const cells = COLUMNS.map(({ isNumber, cell }) => h(isNumber ? "td.number" : "td", cell(turn)));
  return h("tr", cells);
}
