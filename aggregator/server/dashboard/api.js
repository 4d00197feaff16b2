/** Calls the admin API with the token that this tab signed in with. */

const KEY = "covey-admin-token";

export class Refused extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {unknown} error */
export const causeOf = (error) => (error instanceof Error ? error.message : String(error));

export const session = {
  isOpen: () => sessionStorage.getItem(KEY) !== null,
  /** @param {string} token */
  open: (token) => sessionStorage.setItem(KEY, token),
  close: () => sessionStorage.removeItem(KEY),
};

/**
 * @param {"GET" | "POST"} method
 * @param {string} path
 * @returns {Promise<any>} The reply's JSON.
 */
export async function call(method, path) {
  // A header holds bytes, and a character that is no byte would make `fetch` throw.
  const token = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(KEY) ?? ""));
  // The address is relative, so that a proxy may serve the aggregator under a prefix.
  const response = await fetch(`../v1/admin/${path}`, {
    method,
    headers: { authorization: `Bearer ${token}` },
    cache: "no-store",
    signal: AbortSignal.timeout(30_000),
  });
  if (response.ok) return response.json();
  const refusal = await response.json().catch(() => undefined);
  throw new Refused(response.status, refusal?.message ?? `HTTP status ${response.status}`);
}
