/** One HTTP exchange, for `platform/web.rs`. reqwest can neither refuse a redirect nor tell a stall here. */

export interface Exchange {
  /** The status, the headers that were asked for, and the body. A hidden redirect has the status 0. */
  answer: Promise<[status: number, headers: (string | null)[], body: Uint8Array]>;
  abort(): void;
}

/**
 * Throws if the token is no value for a header. A download fails after `silence` milliseconds without a
 * byte. A browser hides where a redirect leads, so it follows those of downloads itself, by its own
 * rules against mixed content.
 */
export function send(
  url: string,
  body: Uint8Array<ArrayBuffer> | undefined,
  token: string | undefined,
  headers: string[],
  timeout: number,
  silence: number | undefined,
): Exchange {
  const controller = new AbortController();
  const abort = () => controller.abort();
  // No content type is set, which spares a browser the preflight of a cross-origin request.
  const request = new Request(url, {
    method: body ? "POST" : "GET",
    body,
    headers: token === undefined ? {} : { authorization: `Bearer ${token}` },
    redirect: silence && "WorkerGlobalScope" in globalThis ? "follow" : "manual",
    signal: controller.signal,
  });
  const timers = [setTimeout(abort, timeout)];
  function heard(): void {
    clearTimeout(timers[1]);
    if (silence) timers[1] = setTimeout(abort, silence);
  }
  async function receive(): Exchange["answer"] {
    heard();
    const response = await fetch(request);
    heard();
    const watch = new TransformStream({ transform: (chunk, next) => (heard(), next.enqueue(chunk)) });
    const bytes = await (silence ? new Response(response.body?.pipeThrough(watch)) : response).arrayBuffer();
    return [response.status, headers.map((name) => response.headers.get(name)), new Uint8Array(bytes)];
  }
  // The request is named here because Node drops the signal of one that is collected.
  const answer = receive().finally(() => request && timers.forEach(clearTimeout));
  return { answer, abort };
}
