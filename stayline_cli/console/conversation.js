// One open call of the Talk panel: it joins the client to the microphone, speaker and transcript.

import { api, ApiError } from "./api.js";
import { decodeAudio, StaylineError } from "./stayline.js";
import { count, duration, messageOf, whyEnded } from "./words.js";

/** @import { Sound } from "./audio.js" */
/** @import { Call, ProtocolEvent } from "./stayline.js" */
/** @import { Transcript } from "./transcript.js" */

// In an outage, nothing confirms a hang-up. The client then goes on trying in the background.
const HANG_UP_MS = 3000;

export class Conversation {
  /** @type {"connected" | "reconnecting" | "hanging up" | "ended"} */
  state = "connected";
  /** @type {Session | null} The session as the admin port last reported it. */
  session = null;

  #call;
  #sound;
  #transcript;
  #onChange;
  #listening = new AbortController();
  /** @type {number | null} */
  #speechBeganMs = null;
  #response = "";
  #interrupted = "";
  #lostAt = 0;
  #typed = 0;
  /** @type {Set<string>} The typed messages that the worker has not yet accepted. */
  #unconfirmed = new Set();
  #reportedTerms = { released: 0, moved: 0 };

  /**
   * @param {Call} call
   * @param {Sound} sound
   * @param {Transcript} transcript
   * @param {() => void} onChange Called when `state`, `session` or `isListening` changes.
   */
  constructor(call, sound, transcript, onChange) {
    this.#call = call;
    this.#sound = sound;
    this.#transcript = transcript;
    this.#onChange = onChange;
    /** @param {ProtocolEvent} event */
    const words = ({ item_id, delta }) => transcript.addWords("model", item_id, delta);
    /** @type {Record<string, (event: ProtocolEvent) => void>} */
    const handlers = {
      "response.created": ({ response_id }) => (this.#response = response_id),
      "response.output_audio.delta": this.#onAudio,
      "response.output_audio_transcript.delta": words,
      "response.output_text.delta": words,
      "input_audio_buffer.speech_started": this.#onSpeechStarted,
      "input_audio_buffer.speech_stopped": this.#onSpeechStopped,
      "conversation.item.added": this.#onItemAdded,
      "conversation.item.input_audio_transcription.completed": (event) =>
        transcript.addWords("caller", event.item_id, event.transcript),
      error: this.#onError,
      reconnecting: this.#onLost,
      "session.resumed": this.#onResumed,
      end: ({ reason }) => this.#end(reason),
    };
    for (const [type, handler] of Object.entries(handlers)) {
      /** @param {Event} event */
      const listener = (event) => handler.call(this, /** @type {CustomEvent} */ (event).detail);
      call.addEventListener(type, listener, { signal: this.#listening.signal });
    }
  }

  get isOpen() {
    return this.state === "connected" || this.state === "reconnecting";
  }

  get isListening() {
    return this.#sound.isListening;
  }

  /** Reads the session's route, and reports a change of worker, of which a client is not told. */
  async refresh() {
    const session = await api.session(this.#call.session.id);
    if (!this.isOpen) return;
    this.session = session instanceof ApiError ? null : session;
    for (const { event, where, why, term } of this.session?.timeline ?? []) {
      if ((event !== "released" && event !== "moved") || term <= this.#reportedTerms[event]) continue;
      this.#reportedTerms[event] = term;
      if (event === "moved") this.#transcript.addNotice("good", `Moved to ${where}`);
      else if (why === "worker_lost") this.#transcript.addNotice("warning", `Lost ${where}`);
      else this.#transcript.addNotice("warning", `${where} has released the call`);
    }
    this.#onChange();
  }

  /**
   * Sends a typed message. Returns false if the message could not be sent.
   * @param {string} text
   */
  say(text) {
    const id = `typed_${++this.#typed}`;
    const item = { id, type: "message", role: "user", content: [{ type: "input_text", text }] };
    try {
      this.#call.send({ type: "conversation.item.create", event_id: id, item });
    } catch (error) {
      const isTooLarge = error instanceof StaylineError && error.code === "event_too_large";
      const cause = isTooLarge ? "The message is too long. " : "";
      this.#transcript.addNotice("bad", `Not sent. ${cause}${messageOf(error)}.`);
      return false;
    }
    this.#stopPlayback();
    this.#unconfirmed.add(id);
    this.#transcript.addWords("caller", id, text);
    this.#transcript.mark(id, "sending", "sending…");
    return true;
  }

  interrupt() {
    this.#call.bargeIn();
    this.#speechBeganMs = null;
    this.#stopPlayback();
  }

  hangUp() {
    if (!this.isOpen) return;
    this.#sound.mute();
    this.interrupt();
    this.#call.close();
    this.state = "hanging up";
    this.#onChange();
    setTimeout(() => this.#end("client_close"), HANG_UP_MS);
  }

  async toggleMicrophone() {
    if (this.#sound.isListening) {
      this.#sound.mute();
      const isMidTurn = this.#speechBeganMs !== null || this.#call.session.capabilities.proactive;
      if (isMidTurn) this.#call.commit();
      this.#speechBeganMs = null;
    } else {
      const opened = this.#sound.listen((frame) => this.#call.appendAudio(frame));
      this.#onChange();
      await opened.catch((error) => {
        this.#transcript.addNotice("bad", `No microphone: ${messageOf(error)}`);
      });
    }
    this.#onChange();
  }

  /**
   * Asks for a response only now, so that a refused message gets no answer.
   * @param {ProtocolEvent} event
   */
  #onItemAdded({ item }) {
    if (!this.#unconfirmed.delete(item.id)) return;
    this.#transcript.mark(item.id, null);
    if (this.isOpen) this.#call.send({ type: "response.create" });
  }

  /** @param {ProtocolEvent} event */
  #onError({ error }) {
    if (this.#unconfirmed.delete(error.event_id)) {
      this.#transcript.mark(error.event_id, "failed", `Not sent. ${error.message}`);
    } else {
      this.#transcript.addNotice("bad", error.message);
    }
  }

  /** @param {ProtocolEvent} event */
  #onAudio({ response_id, item_id, delta }) {
    if (response_id === this.#interrupted) return;
    this.#transcript.setSpeech("model", item_id, this.#sound.play(item_id, decodeAudio(delta)));
  }

  /** @param {ProtocolEvent} event */
  #onSpeechStarted({ item_id, audio_start_ms }) {
    this.#speechBeganMs = audio_start_ms;
    this.#stopPlayback();
    this.#transcript.setSpeech("caller", item_id, null);
  }

  /** @param {ProtocolEvent} event */
  #onSpeechStopped({ item_id, audio_end_ms }) {
    const seconds = (audio_end_ms - (this.#speechBeganMs ?? audio_end_ms)) / 1000;
    this.#transcript.setSpeech("caller", item_id, seconds);
    this.#speechBeganMs = null;
  }

  /** Stops playback, and truncates the item so that the model remembers only what was played. */
  #stopPlayback() {
    this.#interrupted = this.#response;
    const cut = this.#sound.stopPlayback();
    if (cut === null) return;
    this.#transcript.mark(cut.itemId, "interrupted");
    const { itemId: item_id, heardMs: audio_end_ms } = cut;
    this.#call.send({ type: "conversation.item.truncate", item_id, audio_end_ms });
  }

  #onLost() {
    if (!this.isOpen) return;
    this.#lostAt = performance.now();
    this.state = "reconnecting";
    this.#transcript.addNotice("warning", "Lost the connection to the gateway");
    this.#onChange();
  }

  /** @param {ProtocolEvent} event */
  async #onResumed({ resent }) {
    if (!this.isOpen) return;
    const pause = duration(performance.now() - this.#lostAt);
    const again = resent ? `, and sent ${count(resent, "event")} again` : "";
    const notice = (/** @type {string} */ where) => `Resumed on ${where} after ${pause}${again}`;
    this.state = "connected";
    this.#onChange();
    const rewrite = this.#transcript.addNotice("good", notice(this.#call.gateway));
    await this.refresh();
    if (this.session?.gateway) rewrite(notice(this.session.gateway));
  }

  /** @param {string} reason */
  #end(reason) {
    if (this.state === "ended") return;
    this.state = "ended";
    this.#listening.abort();
    this.#sound.close();
    for (const id of this.#unconfirmed) this.#transcript.mark(id, "failed", "Not delivered");
    if (reason === "client_close") this.#transcript.addNotice("plain", "You hung up");
    else this.#transcript.addNotice("bad", `The call has ended: ${whyEnded(reason)}`);
    this.#onChange();
  }
}
