// Calls over WebRTC. The browser sends and plays the audio, and events use a data channel.
//
//   const call = await connect(["https://calls.example.com"], { model: "voice", apiKey: secret });

import { Call, StaylineError } from "./stayline.js";

/** @import { Link, Options, ProtocolEvent, Transport } from "./stayline.js" */
/**
 * @typedef {object} MediaOptions
 * @property {MediaStream} [microphone] By default, the call asks for the microphone.
 * @property {HTMLAudioElement} [speaker] By default, the call plays through an element of its own.
 * @property {RTCConfiguration} [configuration] For example, a TURN server.
 */

// A dead gateway closes nothing over UDP, so this is how long its callers hear silence.
const LINK_TIMEOUT = 2;
// A resume needs a request, and then several round trips.
const DIAL_TIMEOUT = 5;

/**
 * Opens a session on the first gateway that answers. `session` has OpenAI's form of the settings.
 * @param {string | string[]} gateways
 * @param {Options & MediaOptions} options
 */
export async function connect(gateways, options = {}) {
  if (!(options.microphone || navigator.mediaDevices)) {
    const message = "The page must be on HTTPS or localhost to use the microphone";
    throw new StaylineError({ code: "no_microphone", message });
  }
  const microphone = options.microphone ?? (await navigator.mediaDevices.getUserMedia({ audio: true }));
  const release = () => {
    if (!options.microphone) microphone.getTracks().forEach((track) => track.stop());
  };
  const media = { ...options, microphone, speaker: options.speaker ?? new Audio() };
  /** @type {Transport} */
  const transport = {
    open: (url, key, first) => new PeerLink(url, key, first, media),
    isWebRtc: true,
    dialTimeout: DIAL_TIMEOUT,
  };
  try {
    const linkTimeout = options.linkTimeout ?? LINK_TIMEOUT;
    const call = new Call(gateways, { ...options, linkTimeout }, transport);
    await call.opened;
    call.addEventListener("end", release);
    return call;
  } catch (error) {
    release();
    throw error;
  }
}

/**
 * One peer connection, with the members of a WebSocket that a call uses.
 * @implements {Link}
 */
class PeerLink {
  /** @type {Link["onopen"]} */
  onopen = null;
  /** @type {Link["onmessage"]} */
  onmessage = null;
  /** @type {Link["onclose"]} */
  onclose = null;

  #peer;
  #channel;
  #request = new AbortController();

  /**
   * @param {URL} gateway
   * @param {string} key
   * @param {ProtocolEvent} first
   * @param {MediaOptions & { microphone: MediaStream, speaker: HTMLAudioElement }} media
   */
  constructor(gateway, key, first, { microphone, speaker, configuration }) {
    const peer = (this.#peer = new RTCPeerConnection(configuration));
    peer.addTrack(microphone.getAudioTracks()[0], microphone);
    peer.ontrack = ({ track }) => {
      speaker.autoplay = true;
      speaker.srcObject = new MediaStream([track]);
    };
    peer.onconnectionstatechange = () => peer.connectionState === "failed" && this.onclose?.();
    this.#channel = peer.createDataChannel("oai-events");
    this.#channel.onmessage = (message) => this.onmessage?.(message);
    this.#channel.onclose = () => this.onclose?.();
    this.#offer(offerUrl(gateway, first), key).catch(() => this.onclose?.());
  }

  get readyState() {
    return this.#channel.readyState === "open" ? 1 : 0;
  }

  /** @param {string} frame */
  send(frame) {
    this.#channel.send(frame);
  }

  close() {
    this.#request.abort();
    this.#peer.close();
  }

  /**
   * @param {URL} url
   * @param {string} key
   */
  async #offer(url, key) {
    await this.#peer.setLocalDescription();
    const { signal } = this.#request;
    const headers = { "Content-Type": "application/sdp", ...(key && { Authorization: `Bearer ${key}` }) };
    const body = this.#peer.localDescription?.sdp;
    const response = await fetch(url, { method: "POST", headers, body, signal });
    if (response.ok) {
      await this.#peer.setRemoteDescription({ type: "answer", sdp: await response.text() });
    } else {
      const { error } = await response.json();
      if (!error?.code) throw new Error("The reply is not from a gateway");
      this.onmessage?.({ data: JSON.stringify({ type: "error", error }) });
    }
  }
}

/**
 * @param {URL} gateway
 * @param {ProtocolEvent} first
 */
function offerUrl(gateway, { type, ...resume }) {
  const url = new URL(String(gateway).replace(/^ws/, "http"));
  url.pathname = url.pathname.replace(/(\/calls)?\/?$/, "/calls");
  url.searchParams.delete("duplex");
  if (type === "session.resume") {
    for (const [name, value] of Object.entries(resume)) url.searchParams.set(name, value);
  }
  return url;
}
