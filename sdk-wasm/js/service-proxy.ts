/** Makes calls on a service from the caller's thread, where the app's callbacks live. */

import type { Feed } from "./data.js";
import { CoveyError, describe, invalidData } from "./error.js";
import type { ClientHooks, Connection, FromService, Methods, Question, Spawn } from "./messages.js";
import type { Turn } from "./turn.js";
import type { Progress } from "./types.js";

/** How long a stopped call may take to free its place before its caller stops waiting for it. */
const GRACE = 300;

export interface Hooks {
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
  data?: Feed;
  mayTrain?: () => unknown;
  turn?: Turn;
}

interface Pending extends Hooks {
  method: keyof Methods;
  resolve: (value: unknown) => void;
  reject: (error: CoveyError) => void;
  /** Why the call was told to stop. */
  stopped?: CoveyError;
  grace?: ReturnType<typeof setTimeout>;
}

function callbackError(name: string, cause: unknown): CoveyError {
  if (cause instanceof CoveyError) return cause;
  return new CoveyError("callback", `the \`${name}\` function failed: ${describe(cause)}`, { cause });
}

/** The service lives for as long as a client, a model or a call holds it. */
export class ServiceProxy {
  readonly #connection: Connection;
  readonly #pending = new Map<number, Pending>();
  readonly #client: ClientHooks | undefined;
  #serial = 0;
  #holders = 1;
  #crashed: CoveyError | undefined;
  /** Only its code and message pass through the service, so its `cause` is kept here. */
  #tokenError: CoveyError | undefined;

  /** The creator holds it, and must release it. */
  constructor(spawn: Spawn, client?: ClientHooks) {
    this.#client = client;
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

  async holding<T>(work: () => Promise<T>): Promise<T> {
    this.hold();
    return work().finally(() => this.release());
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
    // Until the result, which may come after a stopped call has been rejected.
    this.hold();
    try {
      return (await new Promise<unknown>((resolve, reject) => {
        this.#pending.set(id, { ...hooks, method, resolve, reject });
        this.#connection.post({ type: "call", id, method, args });
      })) as ReturnType<Methods[M]>;
    } finally {
      signal?.removeEventListener("abort", onAbort);
    }
  }

  /** Stops every call that takes part in a sum. */
  stopTraining(error: CoveyError): void {
    for (const [id, { method }] of this.#pending)
      if (method === "train" || method === "resend") this.#stop(id, error);
  }

  #stop(id: number, error: CoveyError): void {
    const call = this.#pending.get(id);
    if (!call || call.stopped) return;
    call.stopped = error;
    call.grace = setTimeout(() => call.reject(error), GRACE);
    this.#connection.post({ type: "stop", id, code: error.code });
  }

  #receive(message: FromService): void {
    if (message.type === "ask") return void this.#answer(message);
    const call = this.#pending.get(message.id);
    if (!call) return;
    if (message.type === "result") {
      this.#pending.delete(message.id);
      clearTimeout(call.grace);
      this.release();
      const { failure } = message;
      if (!failure) return call.resolve(message.value);
      const token = this.#tokenError;
      const original =
        token?.code === failure.code && failure.message.endsWith(token.message) ? token : undefined;
      call.reject(call.stopped ?? original ?? new CoveyError(failure.code, failure.message));
    } else if (!call.stopped) {
      try {
        call.onProgress?.(message.progress);
      } catch (cause) {
        this.#stop(message.id, callbackError("onProgress", cause));
      }
    }
  }

  async #answer({ question, about, id }: Question): Promise<void> {
    try {
      const call = id === undefined ? undefined : this.#pending.get(id);
      // A call that has been stopped waits for no answer, and its hooks are the app's no longer.
      if (id !== undefined && (!call || call.stopped)) throw new CoveyError("aborted", "it has ended");
      const hooks = {
        ...this.#client,
        data: call?.data,
        mayTrain: call?.mayTrain,
        echo: undefined,
        takeTurn: () => call?.turn?.take(),
        releaseTurn: () => call?.turn?.release(),
      };
      const value = await hooks[about]?.();
      try {
        this.#connection.post({ type: "answer", question, value: about === "mayTrain" ? !!value : value });
      } catch (cause) {
        throw invalidData(`an image cannot be read, as when it is from another origin: ${describe(cause)}`);
      }
    } catch (cause) {
      const error = callbackError(about, cause);
      if (about === "token") this.#tokenError = error;
      if (id !== undefined) this.#stop(id, error);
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
    this.#pending.clear();
    this.#connection.close();
  }
}
