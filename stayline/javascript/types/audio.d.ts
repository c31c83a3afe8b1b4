import type { Call } from "./stayline.js";
export declare class Sound {
    #private;
    inputRate: number;
    outputRate: number;
    /** The value for `audio` in the session's settings. */
    get formats(): {
        input: {
            sample_rate_hz: number;
        };
        output: {
            sample_rate_hz: number;
        };
    };
    /**
     * Plays a call's answers and sends it the microphone, until the call ends. If the caller
     * interrupts an answer, the model's history keeps only the part that was played.
     * @param {Call} call
     */
    join(call: Call): Promise<void>;
    get isListening(): boolean;
    /**
     * Turns the microphone on. A `mute` takes effect even while the microphone is being opened.
     * @param {(frame: Int16Array) => void} onFrame
     */
    listen(onFrame: (frame: Int16Array) => void): Promise<void>;
    mute(): void;
    /**
     * Queues PCM16 for playback. Returns the item's total audio so far, in seconds.
     * @param {string} itemId
     * @param {ArrayBuffer} audio
     */
    play(itemId: string, audio: ArrayBuffer): number;
    /** Stops playback. Returns the interrupted item's id and its played time, or null. */
    stopPlayback(): {
        itemId: string;
        heardMs: number;
    } | null;
    close(): void;
}
