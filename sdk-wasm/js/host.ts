/** Makes calls on a service from the caller's thread, where the app's callbacks live. */

import { CoveyError, describe } from "./error.js";
import type { Connection, FromService, Methods, Spawn } from "./messages.js";
import type { Progress } from "./types.js";

export interface Hooks {
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
  data?: () => unknown;
}

interface Pending extends Hooks {
  resolve: (value: unknown) => void;
  reject: (error: CoveyError) => void;
  /** Why the call was told to stop. */
  stopped?: CoveyError;
}

function callbackError(name: string, cause: unknown): CoveyError {
  if (cause instanceof CoveyError) return cause;
  return new CoveyError("callback", `the \`${name}\` function failed: ${describe(cause)}`, { cause });
}

/** The service lives for as long as a client, a model or a call holds it. */
export class Host {
  readonly #connection: Connection;
  readonly #pending = new Map<number, Pending>();
  readonly #token: (() => unknown) | undefined;
  #serial = 0;
  #holders = 1;
  #crashed: CoveyError | undefined;
  /** Only its code and message pass through the service, so its `cause` is kept here. */
  #tokenError: CoveyError | undefined;

  /** The creator holds it, and must release it. */
  constructor(spawn: Spawn, token?: () => unknown) {
    this.#token = token;
    try {
      this.#connection = spawn(
        (message) => this.#receive(message),
        (cause, code) => this.#crash(cause, code),
      );
    } catch (cause) {
      throw new CoveyError("load", `cannot start Covey's worker: ${describe(cause)}`, { cause });
    }
  }

  hold(): void {
    this.#holders++;
  }

  release(): void {
    if (--this.#holders === 0) this.#connection.close();
  }

  /** The arrays among `args` are moved to the service. */
  async call<M extends keyof Methods>(
    method: M,
    args: Parameters<Methods[M]>,
    hooks: Hooks = {},
  ): Promise<ReturnType<Methods[M]>> {
    const { signal } = hooks;
    const aborted = () =>
      new CoveyError("aborted", "stopped by the caller's signal", { cause: signal?.reason });
    if (this.#crashed) throw this.#crashed;
    if (signal?.aborted) throw aborted();

    const id = this.#serial++;
    const onAbort = () => this.#stop(id, aborted());
    signal?.addEventListener("abort", onAbort);
    this.hold();
    try {
      return (await new Promise<unknown>((resolve, reject) => {
        this.#pending.set(id, { ...hooks, resolve, reject });
        this.#connection.post({ type: "call", id, method, args });
      })) as ReturnType<Methods[M]>;
    } finally {
      signal?.removeEventListener("abort", onAbort);
      this.#pending.delete(id);
      this.release();
    }
  }

  /** Stops every call that trains in a round. */
  stopTraining(error: CoveyError): void {
    for (const [id, call] of this.#pending) if (call.data) this.#stop(id, error);
  }

  #stop(id: number, error: CoveyError): void {
    const call = this.#pending.get(id);
    if (!call || call.stopped) return;
    call.stopped = error;
    this.#connection.post({ type: "stop", id });
  }

  #receive(message: FromService): void {
    if (message.type === "ask") return void this.#answer(message.question, message.id);
    const call = this.#pending.get(message.id);
    if (!call) return;
    if (message.type === "result") {
      const { failure } = message;
      if (!failure) return call.resolve(message.value);
      const original = failure.message === this.#tokenError?.message ? this.#tokenError : undefined;
      call.reject(call.stopped ?? original ?? new CoveyError(failure.code, failure.message));
    } else if (!call.stopped) {
      try {
        call.onProgress?.(message.progress);
      } catch (cause) {
        this.#stop(message.id, callbackError("onProgress", cause));
      }
    }
  }

  async #answer(question: number, id: number | undefined): Promise<void> {
    try {
      const value = await (id === undefined ? this.#token : this.#pending.get(id)?.data)?.();
      this.#connection.post({ type: "answer", question, value });
    } catch (cause) {
      const error = callbackError(id === undefined ? "token" : "data", cause);
      if (id === undefined) this.#tokenError = error;
      else this.#stop(id, error);
      this.#connection.post({
        type: "answer",
        question,
        failure: { code: error.code, message: error.message },
      });
    }
  }

  #crash(cause: string, code = "internal"): void {
    this.#crashed = new CoveyError(code, `Covey's worker failed: ${cause}`);
    for (const call of this.#pending.values()) call.reject(this.#crashed);
    this.#connection.close();
  }
}
