/** The cohort and ticket of a task's upload whose outcome the client has not heard. */

import type { VersionCache } from "./cache.js";
import { result } from "./database.js";

/** It outlives a call, and with `storage`, a reload. Nothing here rejects. */
export class LastUpload {
  readonly #task: string;
  readonly #storage: VersionCache | undefined;
  #seat: Uint8Array | undefined;

  constructor(task: string, storage: VersionCache | undefined) {
    this.#task = task;
    this.#storage = storage;
  }

  async read(): Promise<unknown> {
    const stored = this.#storage?.attempt<unknown>("read", ({ uploads }) => result(uploads.get(this.#task)));
    return (await stored) ?? this.#seat;
  }

  async write(seat: Uint8Array | undefined): Promise<void> {
    this.#seat = seat;
    await this.#storage?.attempt<unknown>(seat ? "create" : "change", ({ uploads }) =>
      seat ? result(uploads.put(seat, this.#task)) : result(uploads.delete(this.#task)),
    );
  }
}
