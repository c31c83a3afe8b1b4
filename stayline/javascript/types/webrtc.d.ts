import { Call } from "./stayline.js";
import type { Options } from "./stayline.js";
export type MediaOptions = {
    /**
     * By default, the call asks for the microphone.
     */
    microphone?: MediaStream;
    /**
     * By default, the call plays through an element of its own.
     */
    speaker?: HTMLAudioElement;
    /**
     * For example, a TURN server.
     */
    configuration?: RTCConfiguration;
};
/**
 * Opens a session on the first gateway that answers. `session` has OpenAI's form of the settings.
 * @param {string | string[]} gateways
 * @param {Options & MediaOptions} options
 */
export declare function connect(gateways: string | string[], options?: Options & MediaOptions): Promise<Call>;
