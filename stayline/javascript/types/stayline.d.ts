export type ProtocolEvent = Record<string, any>;
export type ErrorInfo = {
    code: string;
    message: string;
    retryable?: boolean;
};
export type AudioBytes = ArrayBuffer | ArrayBufferView;
export type Options = {
    model?: string;
    /**
     * The session's settings.
     */
    session?: Record<string, any>;
    apiKey?: string | (() => string | Promise<string>);
    /**
     * In seconds.
     */
    linkTimeout?: number;
    /**
     * In seconds.
     */
    resumeTimeout?: number;
    /**
     * Cancels `connect`. It has no effect on an open call.
     */
    signal?: AbortSignal;
};
export type Link = {
    readyState: number;
    send: (frame: string) => void;
    close: () => void;
    onopen: (() => void) | null;
    onmessage: ((message: {
        data: string;
    }) => void) | null;
    onclose: (() => void) | null;
};
export type Transport = {
    open: (url: URL, key: string, first: ProtocolEvent) => Link;
    /**
     * If so, the server speaks first, and audio is not among the events.
     */
    isWebRtc?: boolean;
    /**
     * In seconds. The default is the call's `linkTimeout`.
     */
    dialTimeout?: number;
};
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
export declare class StaylineError extends Error {
    code: string;
    retryable: boolean;
    /** @param {ErrorInfo} info */
    constructor({ code, message, retryable }: ErrorInfo);
}
/**
 * Opens a session on the first gateway that answers.
 * @param {string | string[]} gateways
 * @param {Options} options
 */
export declare function connect(gateways: string | string[], options?: Options): Promise<Call>;
/**
 * @param {typeof WebSocket} Socket
 * @returns {Transport}
 */
export declare function webSockets(Socket: typeof WebSocket): Transport;
/**
 * One voice call. Each server event is dispatched once, in order, as a CustomEvent's `detail`.
 * Listen for the event's type, or for "event" to get all.
 * "reconnecting", "closing" and "end" also fire.
 */
export declare class Call extends EventTarget {
    #private;
    opened: Promise<void>;
    /** @type {Record<string, any>} The session's current settings. */
    session: Record<string, any>;
    /** The origin of the connected gateway. */
    gateway: string;
    resumes: number;
    /** @type {{ reason: string, retryable: boolean } | null} Null until the "end" event. */
    ending: {
        reason: string;
        retryable: boolean;
    } | null;
    /**
     * Use `connect` instead.
     * @param {string | string[]} gateways
     * @param {Options} options
     * @param {Transport} transport
     */
    constructor(gateways: string | string[], options: Options, transport: Transport);
    /**
     * Calls `listener` with each event of this type. Returns a function that stops that.
     * @param {string} type
     * @param {(event: ProtocolEvent) => void} listener
     */
    on(type: string, listener: (event: ProtocolEvent) => void): () => void;
    /**
     * Sends a client event. It is buffered until Redis stores it, and resent after a resume.
     * @param {ProtocolEvent} event
     */
    send(event: ProtocolEvent): void;
    /**
     * Sends audio: an ArrayBuffer or a typed array in the session's input format.
     * @param {AudioBytes} audio
     */
    appendAudio(audio: AudioBytes): void;
    commit({ respond }?: {
        respond?: boolean | undefined;
    }): void;
    /** @param {string} text */
    sendText(text: string, { respond }?: {
        respond?: boolean | undefined;
    }): void;
    /** Stops the running response, if any, and drops uncommitted audio. */
    bargeIn(): void;
    /** Ends the session after any running response finishes. The "end" event follows. */
    close(): void;
    /**
     * Resolves when Redis has stored every event sent so far.
     * @returns {Promise<void>}
     */
    flush(): Promise<void>;
}
/** @param {AudioBytes} audio */
export declare function encodeAudio(audio: AudioBytes): string;
/**
 * Decodes a base64 audio delta into an ArrayBuffer.
 * @param {string} base64
 */
export declare function decodeAudio(base64: string): ArrayBuffer;
