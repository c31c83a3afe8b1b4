// Calls the admin port's JSON API.

export class ApiError extends Error {
  /**
   * @param {number} status The HTTP status, or 0 if there was no reply.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * Resolves with the reply, or with an ApiError. It never rejects. A request with a body is a POST.
 * @template Reply
 * @param {string} path
 * @param {{ body?: object, headers?: Record<string, string>, timeoutMs?: number }} options
 * @returns {Promise<Reply | ApiError>}
 */
async function request(path, { body, headers, timeoutMs = 15_000 } = {}) {
  // Drop any password from the page's URL, because fetch() rejects URLs with credentials.
  const url = new URL(`api/${path}`, location.origin + location.pathname);
  const post = body && { method: "POST", body: JSON.stringify(body) };
  try {
    const response = await fetch(url, { headers, signal: AbortSignal.timeout(timeoutMs), ...post });
    if (response.ok) return await response.json();
    const isJson = response.headers.get("Content-Type")?.includes("json");
    const message = isJson ? (await response.json()).error.message : await response.text();
    return new ApiError(response.status, message);
  } catch {
    return new ApiError(0, "The gateway that serves this page does not answer");
  }
}

export const api = {
  /** @type {() => Promise<Status | ApiError>} */
  status: () => request("status", { timeoutMs: 3000 }),
  /** @type {() => Promise<Fleet | ApiError>} */
  fleet: () => request("fleet"),
  /** @type {(query: Record<string, string>) => Promise<SessionPage | ApiError>} */
  sessions: (query) => request(`sessions?${new URLSearchParams(query)}`),
  /** @type {(id: string) => Promise<Session | ApiError>} */
  session: (id) => request(`sessions/${id}`),
  /** @type {(id: string) => Promise<{ lines: Line[] | null } | ApiError>} */
  transcript: (id) => request(`sessions/${id}/transcript`),
  /** @type {(id: string, purge: boolean) => Promise<Session | ApiError>} */
  close: (id, purge) => request(`sessions/${id}/close`, { body: { purge } }),
  /** @type {(role: string, name: string) => Promise<DrainPreview | ApiError>} */
  previewDrain: (role, name) => request(`${role}s/${encodeURIComponent(name)}/drain-preview`),
  /** @type {(role: string, name: string) => Promise<{ detail: string } | ApiError>} */
  drain: (role, name) => request(`${role}s/${encodeURIComponent(name)}/drain`, { body: {} }),
  /** @type {(key: string) => Promise<{ refusal: { message: string } | null } | ApiError>} */
  checkKey: (key) => request("check-key", { body: {}, headers: { "Stayline-Api-Key": key } }),
};

/**
 * Replaces a wildcard host in a process's listening address with this page's host.
 * @param {string} address
 */
export function reachable(address) {
  const url = new URL(address);
  if (["0.0.0.0", "[::]"].includes(url.hostname)) url.hostname = location.hostname;
  return url.href.replace(/\/$/, "");
}
