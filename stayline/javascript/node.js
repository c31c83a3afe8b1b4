// The entry point for Node.js, which has no WebSocket of its own before version 22.

import WebSocket from "ws";
import { Call, webSockets } from "./stayline.js";

export * from "./stayline.js";

/** @type {typeof import("./stayline.js").connect} */
export async function connect(gateways, options = {}) {
  const call = new Call(gateways, options, webSockets(/** @type {any} */ (WebSocket)));
  await call.opened;
  return call;
}
