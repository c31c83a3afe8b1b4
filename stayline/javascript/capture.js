// An audio worklet that splits the microphone's signal into 20 ms frames of PCM16.

class Capture extends AudioWorkletProcessor {
  #frame = new Int16Array(Math.round(sampleRate / 50));
  #filled = 0;

  /** @param {Float32Array[][]} inputs */
  process([[samples = new Float32Array()]]) {
    for (const sample of samples) {
      this.#frame[this.#filled++] = Math.max(-1, Math.min(1, sample)) * 32767;
      if (this.#filled === this.#frame.length) {
        this.port.postMessage(this.#frame);
        this.#filled = 0;
      }
    }
    return true;
  }
}

registerProcessor("capture", Capture);
