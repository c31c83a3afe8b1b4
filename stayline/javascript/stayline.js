// Stayline's JavaScript client. It resumes a call after a lost connection, and imports nothing.
//
//   const call = await connect(["wss://calls.example.com"], { model: "voice", apiKey: secret });
//   call.addEventListener("response.output_audio.delta", (e) => play(decodeAudio(e.detail.delta)));
//   call.appendAudio(pcm16);

// Limits unacknowledged input. The server's limit is higher, so our acks never wait behind input.
const WINDOW_BYTES = 4 * 2 ** 20;
const ACK_EVERY = 32;
const TICK_MS = 250;
const OPEN = 1;
const KEEPALIVE_MS = 30_000;
// These errors concern one gateway and not the session, so another gateway may succeed.
const TRY_ANOTHER = [
  "connection_failed",
  "redis_unavailable",
  "gateway_draining",
  "gateway_overloaded",
  "resume_raced",
];
// Browsers cannot ping, so resend event 1 instead. A gateway acks a duplicate even without Redis.
const PROBE = JSON.stringify({ type: "session.update", session: {}, client_event_seq: 1 });
const OWN_EVENTS = ["session.resume", "session.heartbeat", "session.event_ack"];
// The characters that a WebSocket subprotocol may have.
const KEY_PATTERN = /^[\w!#$%&'*+.^`|~-]*$/;

/** @typedef {Record<string, any>} ProtocolEvent An event, with the protocol's field names. */
/** @typedef {{ code: string, message: string, retryable?: boolean }} ErrorInfo */
/** @typedef {ArrayBuffer | ArrayBufferView} AudioBytes */
/**
 * @typedef {object} Options
 * @property {string} [model]
 * @property {Record<string, any>} [session] The session's settings.
 * @property {string | (() => string | Promise<string>)} [apiKey]
 * @property {number} [linkTimeout] In seconds.
 * @property {number} [resumeTimeout] In seconds.
 * @property {AbortSignal} [signal] Cancels `connect`. It has no effect on an open call.
 */
/**
 * The members of a WebSocket that a call uses.
 * @typedef {object} Link
 * @property {number} readyState
 * @property {(frame: string) => void} send
 * @property {() => void} close
 * @property {(() => void) | null} onopen
 * @property {((message: { data: string }) => void) | null} onmessage
 * @property {(() => void) | null} onclose
 */
/**
 * @typedef {object} Transport
 * @property {(url: URL, key: string, first: ProtocolEvent) => Link} open
 * @property {boolean} [isWebRtc] If so, the server speaks first, and audio is not among the events.
 * @property {number} [dialTimeout] In seconds. The default is the call's `linkTimeout`.
 */

export class StaylineError extends Error {
  /** @param {ErrorInfo} info */
  constructor({ code, message, retryable = false }) {
    super(message);
    this.name = "StaylineError";
    this.code = code;
    this.retryable = retryable;
  }
}

/**
 * Opens a session on the first gateway that answers.
 * @param {string | string[]} gateways
 * @param {Options} options
 */
export async function connect(gateways, options = {}) {
  const call = new Call(gateways, options, webSockets(WebSocket));
  await call.opened;
  return call;
}

/**
 * @param {typeof WebSocket} Socket
 * @returns {Transport}
 */
export function webSockets(Socket) {
  return {
    open(url, key) {
      const socket = new Socket(url, key ? ["realtime", `openai-insecure-api-key.${key}`] : []);
      // A close follows every error. In Node.js, an error without a handler would end the process.
      socket.onerror = () => {};
      return /** @type {any} */ (socket);
    },
  };
}

/**
 * One voice call. Each server event is dispatched once, in order, as a CustomEvent's `detail`.
 * Listen for the event's type, or for "event" to get all.
 * "reconnecting", "closing" and "end" also fire.
 */
export class Call extends EventTarget {
  /** @type {Record<string, any>} The session's current settings. */
  session = {};
  /** The origin of the connected gateway. */
  gateway = "";
  resumes = 0;
  /** @type {{ reason: string, retryable: boolean } | null} Null until the "end" event. */
  ending = null;

  #urls;
  #options;
  #transport;
  #urlIndex = -1;
  /** @type {Link | null} */
  #socket = null;
  #token = "";
  /** The token of a resume that was given up. It works again if that resume arrives late. */
  #earlierToken = "";
  #maxEventSize = 15 * 2 ** 20;
  /** @type {string[]} */
  #unstored = [];
  #stored = 1;
  #sent = 0;
  #sentBytes = 0;
  #received = 0;
  #acked = -1;
  #receivedAt = 0;
  #probedAt = 0;
  #sentAt = 0;
  /** @type {ReturnType<typeof setInterval> | undefined} */
  #timer;
  /** @type {{ number: number, resolve: () => void, reject: (error: Error) => void }[]} */
  #waiting = [];

  /**
   * Use `connect` instead.
   * @param {string | string[]} gateways
   * @param {Options} options
   * @param {Transport} transport
   */
  constructor(gateways, options, transport) {
    super();
    this.#transport = transport;
    const { linkTimeout = 5, resumeTimeout = 30, session = {} } = options;
    this.#options = { ...options, linkTimeout, resumeTimeout, session };
    this.#urls = [gateways].flat().map((address) => realtimeUrl(address, options.model));
    this.opened = this.#open();
  }

  /**
   * Calls `listener` with each event of this type. Returns a function that stops that.
   * @param {string} type
   * @param {(event: ProtocolEvent) => void} listener
   */
  on(type, listener) {
    /** @param {Event} event */
    const call = (event) => listener(/** @type {CustomEvent} */ (event).detail);
    this.addEventListener(type, call);
    return () => this.removeEventListener(type, call);
  }

  /**
   * Sends a client event. It is buffered until Redis stores it, and resent after a resume.
   * @param {ProtocolEvent} event
   */
  send(event) {
    if (this.ending) throw this.#failure();
    if (OWN_EVENTS.includes(event.type)) {
      const message = `The client sends ${event.type} itself`;
      throw new StaylineError({ code: "bad_event", message });
    }
    const number = this.#stored + this.#unstored.length + 1;
    const frame = JSON.stringify({ ...event, client_event_seq: number });
    if (new Blob([frame]).size > this.#maxEventSize) {
      const message = `An event must be at most ${this.#maxEventSize} bytes`;
      throw new StaylineError({ code: "event_too_large", message });
    }
    this.#unstored.push(frame);
    this.#transmit();
  }

  /**
   * Sends audio: an ArrayBuffer or a typed array in the session's input format.
   * @param {AudioBytes} audio
   */
  appendAudio(audio) {
    this.send({ type: "input_audio_buffer.append", audio: encodeAudio(audio) });
  }

  commit({ respond = true } = {}) {
    this.send({ type: "input_audio_buffer.commit", response_create: respond });
  }

  /** @param {string} text */
  sendText(text, { respond = true } = {}) {
    const item = { type: "message", role: "user", content: [{ type: "input_text", text }] };
    this.send({ type: "conversation.item.create", item });
    if (respond) this.send({ type: "response.create" });
  }

  /** Stops the running response, if any, and drops uncommitted audio. */
  bargeIn() {
    if (!this.#transport.isWebRtc) return this.send({ type: "barge_in" });
    this.send({ type: "output_audio_buffer.clear" });
    this.send({ type: "input_audio_buffer.clear" });
  }

  /** Ends the session after any running response finishes. The "end" event follows. */
  close() {
    if (this.ending) return;
    this.send({ type: "session.close" });
    this.#emit("closing", {});
  }

  /**
   * Resolves when Redis has stored every event sent so far.
   * @returns {Promise<void>}
   */
  flush() {
    if (!this.#unstored.length) return Promise.resolve();
    if (this.ending) return Promise.reject(this.#failure());
    const number = this.#stored + this.#unstored.length;
    return new Promise((resolve, reject) => this.#waiting.push({ number, resolve, reject }));
  }

  async #open() {
    const first = { type: "session.update", session: this.#options.session, client_event_seq: 1 };
    let failure = new StaylineError({ code: "invalid_url", message: "No gateway URL was given" });
    for (let left = this.#urls.length; left > 0; left--) {
      try {
        await this.#dial(first, this.#options.signal);
        this.#timer = setInterval(() => this.#tick(), TICK_MS);
        return;
      } catch (error) {
        if (!(error instanceof StaylineError && TRY_ANOTHER.includes(error.code))) throw error;
        failure = error;
      }
    }
    throw failure;
  }

  async #resume(wasReplaced = false) {
    const useEarlierToken = () => ([this.#token, this.#earlierToken] = [this.#earlierToken, ""]);
    if (wasReplaced) useEarlierToken();
    this.#socket?.close();
    this.#socket = null;
    this.#emit("reconnecting", { gateway: this.gateway });
    const deadline = performance.now() + this.#options.resumeTimeout * 1000;
    for (let attempt = 0; !this.ending; attempt++) {
      const token = this.#token;
      try {
        await this.#dial({
          type: "session.resume",
          session_id: this.session.id,
          resume_token: token,
          last_received_server_event_seq: this.#received,
        });
        this.#earlierToken = attempt ? token : "";
        return;
      } catch (error) {
        if (!(error instanceof StaylineError)) return this.#end("connection_failed");
        if (error.code === "invalid_resume_token") {
          if (!this.#earlierToken) return this.#end(wasReplaced ? "session_replaced" : error.code);
          useEarlierToken();
          continue;
        }
        if (!TRY_ANOTHER.includes(error.code) || performance.now() > deadline) {
          return this.#end(error.code, error.retryable);
        }
      }
      const rounds = (attempt + 1) / this.#urls.length;
      if (Number.isInteger(rounds)) {
        await sleep(Math.min(25 * 2 ** rounds, 1000) * (0.5 + Math.random() / 2));
      }
    }
  }

  /**
   * Connects to the next gateway and sends `first`. Resolves when the gateway accepts the call.
   * @param {ProtocolEvent} first
   * @param {AbortSignal} [signal]
   * @returns {Promise<void>}
   */
  async #dial(first, signal) {
    const url = this.#urls[(this.#urlIndex = (this.#urlIndex + 1) % this.#urls.length)];
    const key = await this.#key();
    signal?.throwIfAborted();
    const { isWebRtc, dialTimeout = this.#options.linkTimeout } = this.#transport;
    const socket = this.#transport.open(url, key, first);
    return new Promise((resolve, reject) => {
      const giveUp = (/** @type {unknown} */ error) => {
        clearTimeout(timer);
        signal?.removeEventListener("abort", cancel);
        socket.onmessage = socket.onclose = null;
        socket.close();
        reject(error);
      };
      const refuse = (/** @type {ErrorInfo} */ error) => giveUp(new StaylineError(error));
      const cancel = () => giveUp(signal?.reason);
      signal?.addEventListener("abort", cancel);
      const fail = () => refuse(unreachable(url));
      // The answer to a new call's offer comes only once the call has a slot.
      const mayQueue = isWebRtc && first.type !== "session.resume";
      const timer = setTimeout(fail, (mayQueue ? this.#options.resumeTimeout : dialTimeout) * 1000);
      socket.onclose = fail;
      socket.onopen = () => {
        // A new session has no timeout from here on, because it may wait in the queue for a slot.
        if (first.type !== "session.resume") clearTimeout(timer);
        socket.send(JSON.stringify(first));
      };
      socket.onmessage = ({ data }) => {
        const event = JSON.parse(data);
        if (event.type === "error") refuse(event.error);
        if (event.type === "session.resync_required") {
          refuse({ code: event.reason, message: "The missed events are no longer stored" });
        }
        if (event.resume_token) {
          clearTimeout(timer);
          signal?.removeEventListener("abort", cancel);
          if (mayQueue) [this.#stored, this.#unstored] = [0, [JSON.stringify(first)]];
          this.#adopt(socket, url, event);
          resolve();
        }
      };
    });
  }

  async #key() {
    const { apiKey } = this.#options;
    let given;
    try {
      given = typeof apiKey === "function" ? await apiKey() : apiKey;
    } catch (cause) {
      const message = `Could not fetch a key: ${cause instanceof Error ? cause.message : cause}`;
      throw new StaylineError({ code: "connection_failed", message, retryable: true });
    }
    const key = String(given || "").trim().replace(/^Bearer\s+/i, "");
    // Check the key here, because the browser's own error would quote it.
    if (!KEY_PATTERN.test(key)) {
      const message = "The API key contains a space or another character that no key has";
      throw new StaylineError({ code: "invalid_api_key", message });
    }
    return key;
  }

  /**
   * @param {Link} socket
   * @param {URL} url
   * @param {ProtocolEvent} greeting
   */
  #adopt(socket, url, greeting) {
    socket.onmessage = ({ data }) => socket === this.#socket && this.#accept(JSON.parse(data));
    socket.onclose = () => socket === this.#socket && this.#resume();
    this.#maxEventSize = greeting.max_event_size ?? this.#maxEventSize;
    this.#socket = socket;
    this.#token = greeting.resume_token;
    this.gateway = this.#transport.isWebRtc ? url.origin.replace(/^ws/, "http") : url.origin;
    this.session = greeting.session;
    this.#receivedAt = this.#sentAt = performance.now();
    this.#acked = -1;
    this.#sent = this.#sentBytes = 0;
    if (greeting.type === "session.resumed") {
      if (greeting.last_received_client_event_seq < this.#stored) return this.#end("state_lost");
      this.resumes++;
      this.#onStored(greeting.last_received_client_event_seq);
      this.#emit(greeting.type, { ...greeting, resent: this.#unstored.length });
    }
    this.#acknowledge();
    this.#transmit();
  }

  /** @param {ProtocolEvent} event */
  #accept(event) {
    this.#receivedAt = performance.now();
    if (event.type === "session.input_ack") return this.#onStored(event.client_event_seq);
    if (event.type === "session.heartbeat_ack") return;
    const number = event.server_event_seq;
    if (number !== undefined) {
      if (number <= this.#received) return;
      if (number > this.#received + 1 && !this.#transport.isWebRtc) return this.#resume();
      this.#received = number;
      if (number - this.#acked >= ACK_EVERY) this.#acknowledge();
    }
    if (event.type === "session.replaced" && this.#earlierToken) return void this.#resume(true);
    if (event.type === "session.updated") this.session = event.session;
    this.#emit(event.type, event);
    if (event.type === "session.replaced") this.#end("session_replaced");
    if (/^session\.(closed|expired)$/.test(event.type)) this.#end(event.reason, event.retryable);
  }

  /** @param {number} number */
  #onStored(number) {
    const frames = this.#unstored.splice(0, Math.max(number - this.#stored, 0));
    this.#stored += frames.length;
    for (const frame of frames.slice(0, this.#sent)) this.#sentBytes -= frame.length;
    this.#sent = Math.max(this.#sent - frames.length, 0);
    while (this.#waiting[0]?.number <= this.#stored) this.#waiting.shift()?.resolve();
    this.#transmit();
  }

  #transmit() {
    while (this.#socket && this.#sent < this.#unstored.length && this.#sentBytes < WINDOW_BYTES) {
      const frame = this.#unstored[this.#sent++];
      this.#sentBytes += frame.length;
      this.#sentAt = performance.now();
      this.#write(frame);
    }
  }

  #acknowledge() {
    this.#acked = this.#received;
    this.#write(JSON.stringify({ type: "session.event_ack", server_event_seq: this.#acked }));
  }

  /** @param {string} frame */
  #write(frame) {
    if (this.#socket?.readyState === OPEN) this.#socket.send(frame);
  }

  #tick() {
    if (!this.#socket) return;
    const now = performance.now();
    const timeout = this.#options.linkTimeout * 1000;
    if (this.#received > this.#acked) this.#acknowledge();
    if (now - this.#sentAt > KEEPALIVE_MS) {
      this.#sentAt = now;
      this.#write(JSON.stringify({ type: "session.heartbeat" }));
    }
    // Measure the timeout from the probe, because a hidden tab's timers can be a minute late.
    if (this.#probedAt <= this.#receivedAt && now - this.#receivedAt > timeout / 2) {
      this.#probedAt = now;
      this.#write(PROBE);
    } else if (this.#probedAt > this.#receivedAt && now - this.#probedAt > timeout / 2) {
      this.#resume();
    }
  }

  /** @param {string} reason */
  #end(reason, retryable = false) {
    this.ending = { reason, retryable };
    clearInterval(this.#timer);
    this.#socket?.close();
    this.#socket = null;
    for (const { reject } of this.#waiting.splice(0)) reject(this.#failure());
    this.#emit("end", this.ending);
  }

  #failure() {
    const { reason, retryable } = /** @type {NonNullable<Call["ending"]>} */ (this.ending);
    return new StaylineError({ code: reason, message: "The session has ended", retryable });
  }

  /**
   * @param {string} type
   * @param {ProtocolEvent} detail
   */
  #emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
    if (detail.type) this.dispatchEvent(new CustomEvent("event", { detail }));
  }
}

/** @param {AudioBytes} audio */
export function encodeAudio(audio) {
  const bytes = ArrayBuffer.isView(audio)
    ? new Uint8Array(audio.buffer, audio.byteOffset, audio.byteLength)
    : new Uint8Array(audio);
  let binary = "";
  for (let start = 0; start < bytes.length; start += 8192) {
    binary += String.fromCharCode(...bytes.subarray(start, start + 8192));
  }
  return btoa(binary);
}

/**
 * Decodes a base64 audio delta into an ArrayBuffer.
 * @param {string} base64
 */
export function decodeAudio(base64) {
  return Uint8Array.from(atob(base64), (character) => character.charCodeAt(0)).buffer;
}

/**
 * @param {string} address
 * @param {string} [model]
 */
function realtimeUrl(address, model) {
  if (!/^(ws|http)s?:\/\/[^/]/.test(address)) {
    const message = "A gateway's URL must look like ws://HOST:PORT or wss://HOST";
    throw new StaylineError({ code: "invalid_url", message });
  }
  const url = new URL(String(address).replace(/^http/, "ws"));
  if (url.pathname === "/") url.pathname = "/v1/realtime";
  url.searchParams.set("duplex", "1");
  if (model) url.searchParams.set("model", model);
  return url;
}

/** @param {URL} url */
function unreachable(url) {
  // A browser does not tell a page why an upgrade failed.
  const message = `${url.origin} cannot be reached, or has refused this page's key or origin`;
  return { code: "connection_failed", message, retryable: true };
}

/** @param {number} milliseconds */
function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
