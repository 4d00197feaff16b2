/** Decides whether a client may train now. It runs beside the wasm module, which asks it. */

import type { LastUpload } from "./last-upload.js";

/** Whether the user has asked the browser to spare data. */
export function savesData(): boolean {
  const { navigator } = globalThis as { navigator?: { connection?: { saveData?: boolean } } };
  return navigator?.connection?.saveData === true;
}

export interface GateRules {
  /** The Web Lock to hold while training, which all tabs of a profile share. */
  lock: string | undefined;
  lastUpload: LastUpload | undefined;
  ignoreSaveData: boolean;
  mayTrain: (() => Promise<unknown>) | undefined;
  /** A round trip to the app, if it watches the progress. */
  echo: (() => Promise<unknown>) | undefined;
}

/** Serves one `train` or `evaluate` call. */
export class Gate {
  readonly #rules: GateRules;
  #release: (() => void) | undefined;
  #closed = false;

  constructor(rules: GateRules) {
    this.#rules = rules;
  }

  /** Why the client may not train, if so. `idle` says that it has no place in a round. */
  async hold(idle: boolean): Promise<"save-data" | "app" | "other-tab" | undefined> {
    const { lock, ignoreSaveData, mayTrain } = this.#rules;
    if (!ignoreSaveData && savesData()) return "save-data";
    // A hook that throws has stopped the call by now.
    if (mayTrain && !(await mayTrain().catch(() => false))) {
      // Another tab may well be allowed to, such as the visible one.
      if (idle) this.#unlock();
      return "app";
    }
    return lock === undefined || this.#release || (await this.#tryLock(lock)) ? undefined : "other-tab";
  }

  /** A stop that the app made on hearing the last report arrives before this settles. */
  async heard(): Promise<void> {
    await this.#rules.echo?.().catch(() => undefined);
  }

  async lastUpload(): Promise<unknown> {
    return this.#rules.lastUpload?.read();
  }

  async noteUpload(seat: Uint8Array | undefined): Promise<void> {
    await this.#rules.lastUpload?.write(seat);
  }

  close(): void {
    this.#closed = true;
    this.#unlock();
  }

  #unlock(): void {
    this.#release?.();
    this.#release = undefined;
  }

  /** Where locks are denied, as without HTTPS, tabs cannot know of each other and all may train. */
  #tryLock(name: string): Promise<boolean> {
    return new Promise<boolean>((resolve, reject) => {
      const keep = (lock: Lock | null) => {
        resolve(lock !== null);
        if (lock && !this.#closed) return new Promise<void>((release) => (this.#release = release));
      };
      navigator.locks.request(name, { ifAvailable: true }, keep).catch(reject);
    }).catch(() => true);
  }
}
