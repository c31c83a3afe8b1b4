// The Talk panel's controls. They make a call from this page through the normal gateways.

import { api, ApiError, reachable } from "./api.js";
import { Sound } from "./audio.js";
import { Conversation } from "./conversation.js";
import { $, element, enable, h, isAction, pill, show } from "./dom.js";
import { choose } from "./session-panel.js";
import { connect, StaylineError } from "./stayline.js";
import { Transcript } from "./transcript.js";
import { messageOf } from "./words.js";

// The button changes its meaning when it is pressed, so it ignores a second press for this long.
const DOUBLE_PRESS_MS = 500;

const button = $("call");
const controls = element("controls", HTMLFieldSetElement);
const key = element("key", HTMLInputElement);
const message = element("message", HTMLInputElement);
const model = element("model", HTMLSelectElement);
const transcript = new Transcript($("transcript"));

/** @type {Fleet | null} */
let fleet = null;
/** @type {AbortController | null} Set while a call is being opened. */
let dialling = null;
/** @type {Conversation | null} */
let conversation = null;
let isRedisReachable = true;
let wasJustPressed = false;

/** @param {Fleet} latest */
export function offerCalls(latest) {
  fleet = latest;
  const models = fleet.models.filter((one) => !one.is_pool);
  const selected = model.value || models.find(({ slots }) => slots)?.model;
  const options = models.map((one) => h("option", { value: one.model }, one.model));
  show(model, options);
  if (selected) model.value = selected;
  key.hidden = !fleet.needs_key;
  render();
}

/** @param {boolean} isReachable */
export function setRedisReachable(isReachable) {
  isRedisReachable = isReachable;
  render();
}

export async function refreshCall() {
  await conversation?.refresh();
}

/** Returns the call's state, and a sentence that explains it if the caller must wait. */
function describeCall() {
  if (conversation && conversation.state !== "connected") return [conversation.state];
  if (!conversation && !dialling) return [];
  if (!isRedisReachable) return ["waiting for Redis", "The call pauses until Redis is back."];
  if (conversation?.session?.state === "queued") {
    return ["waiting for a worker", "The call goes on when another worker takes it."];
  }
  if (conversation) return ["connected"];
  const census = fleet?.models.find((one) => one.model === model.value);
  if (!census?.slots) return ["waiting for a worker", `No worker is serving ${model.value}.`];
  if (census.sessions.active + census.sessions.detached < census.slots) return ["connecting"];
  return ["waiting for a slot", `Every slot of ${model.value} is in use.`];
}

function render() {
  const [state, note] = describeCall();
  if (conversation?.state === "ended") conversation = null;
  show($("call-state"), state && state !== "ended" && pill(state));
  show($("call-note"), note);
  showRoute(conversation?.session ?? null);
  const isBusy = Boolean(conversation ?? dialling);
  show(button, conversation ? "Hang up" : dialling ? "Cancel" : "Call");
  button.className = isBusy ? "danger" : "primary";
  enable(button, fleet !== null && !wasJustPressed && state !== "hanging up");
  $("microphone").setAttribute("aria-pressed", String(conversation?.isListening ?? false));
  setDisabled(model, isBusy);
  setDisabled(controls, !conversation?.isOpen);
}

/** @type {(control: HTMLElement & { disabled: boolean }, isDisabled: boolean) => void} */
function setDisabled(control, isDisabled) {
  if (isDisabled && control.contains(document.activeElement)) button.focus();
  control.disabled = isDisabled;
}

/** @param {Session | null} session */
function showRoute(session) {
  /** @type {(name: string, detail: string) => HTMLElement} */
  const hop = (name, detail) => h("span.hop", h("b", name), h("small", detail));
  show(
    $("route"),
    session && [
      hop("You", "this page"),
      hop(session.gateway ?? "no gateway", `generation ${session.generation}`),
      hop(session.worker ?? "no worker", `term ${session.term}`),
    ],
  );
}

/** @param {Fleet} fleet */
function gatewayUrls({ here, gateways }) {
  // Try this page's gateway last, so that killing the call's gateway does not stop the console.
  const serving = gateways.filter(({ state }) => state === "serving");
  serving.sort((a, b) => Number(a.name === here) - Number(b.name === here));
  return [...new Set(serving.flatMap(({ url }) => (url ? reachable(url) : [])))];
}

/** @param {Fleet} fleet */
async function dial(fleet) {
  const urls = gatewayUrls(fleet);
  if (fleet.needs_key && !key.value.trim()) {
    key.focus();
    return transcript.addNotice("bad", "Enter an API key. The gateways require one.");
  }
  if (!model.value) return transcript.addNotice("bad", "No worker has started yet");
  if (!urls.length) return transcript.addNotice("bad", "No gateway is serving");
  const { signal } = (dialling = new AbortController());
  const sound = new Sound();
  const session = {
    audio: sound.formats,
    turn_detection: { type: "server_vad" },
    metadata: { from: "console" },
  };
  transcript.clear();
  try {
    const call = await connect(urls, { model: model.value, apiKey: key.value, session, signal });
    conversation = new Conversation(call, sound, transcript, render);
    conversation.refresh();
    choose(call.session.id);
  } catch (error) {
    sound.close();
    if (signal.aborted) transcript.addNotice("plain", "You cancelled the call");
    else transcript.addNotice("bad", await explain(error, urls));
  }
  dialling = null;
  render();
}

/**
 * Names the cause of a failed call. A browser hides why an upgrade failed, so ask the admin port.
 * @param {unknown} error
 * @param {string[]} urls
 */
async function explain(error, urls) {
  if (!(error instanceof StaylineError) || error.code !== "connection_failed") {
    return messageOf(error);
  }
  const check = await api.checkKey(key.value.replace(/\s+/g, " ").trim());
  if (check instanceof ApiError) return error.message;
  return check.refusal?.message ?? `This browser cannot open a call at ${urls.join(" or ")}`;
}

button.addEventListener("click", (click) => {
  if (!fleet || !isAction(click)) return;
  wasJustPressed = true;
  setTimeout(() => {
    wasJustPressed = false;
    render();
  }, DOUBLE_PRESS_MS);
  if (conversation) conversation.hangUp();
  else if (dialling) dialling.abort();
  else dial(fleet);
  render();
});
// Holding Enter down would call and hang up in turn.
button.addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter") event.preventDefault();
});
// Enter in the key field presses the button, which must not end a call.
key.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (conversation || dialling)) event.preventDefault();
});
$("dial").addEventListener("submit", (event) => event.preventDefault());
$("microphone").addEventListener("click", (click) => {
  if (isAction(click)) conversation?.toggleMicrophone();
});
$("interrupt").addEventListener("click", () => conversation?.interrupt());
$("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  if (message.value.trim() && conversation?.say(message.value)) message.value = "";
});
addEventListener("pagehide", () => conversation?.hangUp());
render();
