/** Lets one of a browser profile's tabs at a time take part in a task. It runs on the page's thread. */

/** `take` is called four times a second, and a tab that is silent this often has been frozen. */
const MOST_UNANSWERED = 8;

/** A Web Lock, and the page that holds it. */
export interface Holding {
  name: string;
  clientId: string | undefined;
}

/** "shared": locks are denied, as without HTTPS, so tabs cannot know of each other and all take part. */
export type TurnState = Holding | "shared" | "other-tab";

/** A worker can ask this too. */
export async function holderOf(name: string): Promise<string | undefined> {
  return (await navigator.locks.query()).held?.find((lock) => lock.name === name)?.clientId;
}

/** Serves one call. */
export class Turn {
  readonly #name: () => Promise<string>;
  /** On which those that wait ask whether the holder of the lock still runs. */
  #channel: BroadcastChannel | undefined;
  #unlock: (() => void) | undefined;
  /** The name of the last lock that was asked for. */
  #locked = "";
  #unanswered = 0;
  #closed = false;

  constructor(name: () => Promise<string>) {
    this.#name = name;
  }

  async take(): Promise<TurnState> {
    try {
      if (!this.#unlock && !(await this.#lock(await this.#name()))) return "other-tab";
      const name = this.#locked;
      const clientId = await holderOf(name);
      // It may have been taken meanwhile.
      return this.#unlock ? { name, clientId } : "other-tab";
    } catch {
      return "shared";
    }
  }

  release(): void {
    this.#unlock?.();
    this.#unlock = undefined;
  }

  close(): void {
    this.#closed = true;
    this.#channel?.close();
    this.release();
  }

  #lock(name: string): Promise<boolean> {
    if (this.#closed) return Promise.resolve(false);
    this.#locked = name;
    const channel = (this.#channel ??= new BroadcastChannel(name));
    channel.onmessage = ({ data }) => {
      if (data === "running") this.#unanswered = 0;
      else if (this.#unlock) channel.postMessage("running");
    };
    return new Promise((resolve, reject) => {
      let own: (() => void) | undefined;
      const keep = (lock: Lock | null) => {
        resolve(lock !== null);
        if (this.#closed) return;
        this.#unanswered = lock ? 0 : this.#unanswered + 1;
        if (lock) return new Promise<void>((unlock) => (this.#unlock = own = unlock));
        channel.postMessage("waiting");
      };
      const options = this.#unanswered < MOST_UNANSWERED ? { ifAvailable: true } : { steal: true };
      navigator.locks.request(name, options, keep).catch((error: Error) => {
        // Another tab took the lock while this one was frozen.
        if (this.#unlock === own) this.release();
        reject(error);
      });
    });
  }
}
