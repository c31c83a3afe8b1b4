// Records from the microphone and plays audio, for one call over WebSocket.

import { decodeAudio } from "./stayline.js";

/** @import { Call } from "./stayline.js" */

// Playback starts after this delay, because audio deltas arrive unevenly.
const JITTER_BUFFER_SECONDS = 0.08;
const HIGHEST_OUTPUT_RATE = 48_000;

export class Sound {
  #context = new AudioContext();
  /** @type {AbortController | null} Set while the microphone is on or is being opened. */
  #microphone = null;
  /** @type {Set<AudioBufferSourceNode>} */
  #playing = new Set();
  #endsAt = 0;
  #item = { id: "", seconds: 0 };

  inputRate = this.#context.sampleRate;
  outputRate = Math.min(this.inputRate, HIGHEST_OUTPUT_RATE);

  /** The value for `audio` in the session's settings. */
  get formats() {
    return { input: { sample_rate_hz: this.inputRate }, output: { sample_rate_hz: this.outputRate } };
  }

  /**
   * Plays a call's answers and sends it the microphone, until the call ends. If the caller
   * interrupts an answer, the model's history keeps only the part that was played.
   * @param {Call} call
   */
  async join(call) {
    const stop = () => {
      const cut = this.stopPlayback();
      if (cut === null) return;
      call.send({ type: "conversation.item.truncate", item_id: cut.itemId, audio_end_ms: cut.heardMs });
    };
    call.on("response.output_audio.delta", ({ item_id, delta }) => this.play(item_id, decodeAudio(delta)));
    call.on("input_audio_buffer.speech_started", () => {
      if (call.session.turn_detection?.interrupt_response !== false) stop();
    });
    call.on("output_audio_buffer.cleared", stop);
    call.on("response.done", ({ response }) => response.status_details?.reason === "barge_in" && stop());
    call.on("closing", () => this.mute());
    call.on("end", () => {
      this.mute();
      // A goodbye may still be playing.
      setTimeout(() => this.close(), (this.#endsAt - this.#context.currentTime) * 1000);
    });
    if (call.ending) return this.close();
    await this.listen((frame) => call.appendAudio(frame));
  }

  get isListening() {
    return this.#microphone !== null;
  }

  /**
   * Turns the microphone on. A `mute` takes effect even while the microphone is being opened.
   * @param {(frame: Int16Array) => void} onFrame
   */
  async listen(onFrame) {
    if (this.#microphone) return;
    const { signal } = (this.#microphone = new AbortController());
    try {
      await this.#record(onFrame, signal);
    } catch (error) {
      if (signal.aborted) return;
      this.mute();
      throw error;
    }
  }

  /**
   * @param {(frame: Int16Array) => void} onFrame
   * @param {AbortSignal} muted
   */
  async #record(onFrame, muted) {
    if (!navigator.mediaDevices) throw new Error("The page must be on HTTPS or localhost");
    await this.#context.audioWorklet.addModule(new URL("./capture.js", import.meta.url));
    const stream = await navigator.mediaDevices.getUserMedia({
      audio: { channelCount: 1, echoCancellation: true },
    });
    const release = () => stream.getTracks().forEach((track) => track.stop());
    if (muted.aborted) return release();
    muted.addEventListener("abort", release);
    const capture = new AudioWorkletNode(this.#context, "capture", { numberOfOutputs: 0 });
    capture.port.onmessage = ({ data }) => onFrame(data);
    const source = this.#context.createMediaStreamSource(stream);
    source.connect(capture);
    muted.addEventListener("abort", () => {
      source.disconnect();
      capture.port.onmessage = null;
    });
  }

  mute() {
    this.#microphone?.abort();
    this.#microphone = null;
  }

  /**
   * Queues PCM16 for playback. Returns the item's total audio so far, in seconds.
   * @param {string} itemId
   * @param {ArrayBuffer} audio
   */
  play(itemId, audio) {
    const samples = Float32Array.from(new Int16Array(audio), (sample) => sample / 32768);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: this.outputRate });
    buffer.copyToChannel(samples, 0);
    const node = new AudioBufferSourceNode(this.#context, { buffer });
    node.connect(this.#context.destination);
    const now = this.#context.currentTime;
    if (this.#endsAt < now) this.#endsAt = now + JITTER_BUFFER_SECONDS;
    node.start(this.#endsAt);
    node.onended = () => this.#playing.delete(node);
    this.#playing.add(node);
    this.#endsAt += buffer.duration;
    if (this.#item.id !== itemId) this.#item = { id: itemId, seconds: 0 };
    return (this.#item.seconds += buffer.duration);
  }

  /** Stops playback. Returns the interrupted item's id and its played time, or null. */
  stopPlayback() {
    const unplayed = this.#endsAt - this.#context.currentTime;
    this.#playing.forEach((node) => node.stop());
    this.#endsAt = 0;
    const heardMs = Math.floor(Math.max(this.#item.seconds - unplayed, 0) * 1000);
    return unplayed > 0 ? { itemId: this.#item.id, heardMs } : null;
  }

  close() {
    this.mute();
    if (this.#context.state !== "closed") this.#context.close();
  }
}
