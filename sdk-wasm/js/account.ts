/** Whose storage a client uses: that of the app's `account`, or else that of its token's subject. */

import { databaseName, erase, insist, LEDGERS, move, result, transact, within } from "./database.js";
import { CoveyError } from "./error.js";
import type { ConnectOptions } from "./types.js";

/** How long the storage waits to hear whose it is. */
export const TOKEN_PATIENCE = 30_000;
const PREFETCHED_LIFE = 1000;

/** What a browser remembers of a server's subjects, by the names of their databases. */
interface Subjects {
  /** Stands in while no token can be had. */
  last?: string | undefined;
  /** Gets what was stored under no subject, until all of that has been moved. */
  heir?: string | undefined;
}

export function fromBase64Url(text: string): Uint8Array {
  const letters = atob(text.replaceAll("-", "+").replaceAll("_", "/"));
  return Uint8Array.from(letters, (letter) => letter.charCodeAt(0));
}

/** The `sub` of a JWT. The server checks the signature. */
function subjectOf(token: string): string | undefined {
  try {
    const bytes = fromBase64Url(token.split(".")[1] ?? "");
    const { sub } = JSON.parse(new TextDecoder().decode(bytes)) as { sub?: unknown };
    return typeof sub === "string" ? sub : undefined;
  } catch {
    return undefined;
  }
}

export class Account {
  /** The name of the storage where there is no subject. */
  readonly base: string;
  /** Whether the token decides. */
  readonly isByToken: boolean;
  readonly #server: string;
  readonly #token: ConnectOptions["token"];
  readonly #onChange: () => void;
  /** Unknown until the token function has given a token. */
  #name: string | undefined;
  #opened: Promise<void> | undefined;
  /** A token that was asked for before it was needed. */
  #early: Promise<string> | undefined;

  /** `onChange` hears that a token is of another subject than the one before. */
  constructor(server: string, { account, token }: ConnectOptions, onChange: () => void) {
    this.base = databaseName(server, account);
    this.isByToken = account === undefined && token !== undefined;
    this.#server = server;
    this.#token = token;
    this.#onChange = onChange;
    if (!this.isByToken) this.#name = this.base;
    else if (typeof token === "string") this.#adopt(token);
  }

  get isKnown(): boolean {
    return this.#name !== undefined;
  }

  /** Asks for the first token now. If that fails before anything waits for it, it is as if unasked. */
  prefetch(): void {
    this.#early = this.#ask();
    this.#early.catch(() => (this.#early = undefined));
  }

  /** Drops that token unless a call needs it soon, since the user may have changed by a later call. */
  expirePrefetched(): void {
    if (this.#early) setTimeout(() => (this.#early = undefined), PREFETCHED_LIFE);
  }

  async token(): Promise<string> {
    const asked = this.#early ?? this.#ask();
    this.#early = undefined;
    const token = await asked;
    if (this.isByToken) this.#adopt(token);
    return token;
  }

  async #ask(): Promise<string> {
    const token: unknown = typeof this.#token === "function" ? await this.#token() : this.#token;
    if (typeof token !== "string")
      throw new CoveyError("invalid-options", "the `token` function must give a string");
    return token;
  }

  /**
   * The name of the storage. Until there is a token, that of the last subject stands in, but for what is
   * `personal` only while the device is offline: online, a failing token may mean that nobody is signed in.
   */
  async name(personal: boolean): Promise<string> {
    if (this.#name !== undefined) return this.#name;
    if (personal && globalThis.navigator?.onLine !== false)
      throw new CoveyError(
        "callback",
        "the `token` function gives no token, which says whose storage to use",
      );
    return (await this.#subjects()).last ?? this.base;
  }

  /** The same, once the storage is ready for use. */
  async database(personal: boolean): Promise<string> {
    const name = await this.name(personal);
    if (name === this.#name && name !== this.base && typeof indexedDB !== "undefined")
      await (this.#opened ??= this.#open(name)).catch((error: unknown) => {
        this.#opened = undefined;
        throw error;
      });
    return name;
  }

  /** Erases the storage with `eraseOwn`, or else the database. */
  async forget(eraseOwn: (name: string) => Promise<void> = erase): Promise<void> {
    if (!this.isKnown) await within(TOKEN_PATIENCE, this.token()).catch(() => undefined);
    const name = await this.database(false);
    await eraseOwn(name);
    if (name === this.base) return;
    this.#opened = undefined;
    await this.#subjects((known) => (known.last === name ? { ...known, last: undefined } : known));
  }

  #adopt(token: string): void {
    const name = databaseName(this.#server, undefined, subjectOf(token));
    if (name === this.#name) return;
    if (this.#name !== undefined) this.#onChange();
    [this.#name, this.#opened] = [name, undefined];
  }

  /** The first subject in a browser inherits what was stored under none, so that nothing is lost. */
  async #open(name: string): Promise<void> {
    const claim = (known: Subjects) => ({ last: name, heir: known.heir ?? (known.last ? undefined : name) });
    if ((await this.#subjects(claim, "create")).heir !== name) return;
    await insist("move what is stored to its user", () => move(this.base, name));
    await this.#subjects((known) => ({ ...known, heir: undefined }));
  }

  /** Gives the record after the change. */
  async #subjects(change?: (known: Subjects) => Subjects, mode?: "create"): Promise<Subjects> {
    const key = ["subjects", this.#server];
    const subjects = await insist("tell whose storage to use", () =>
      transact(LEDGERS, mode ?? (change ? "change" : "read"), async ({ records }) => {
        const known = ((await result(records.get(key))) ?? {}) as Subjects;
        if (change) records.put(change(known), key);
        return change?.(known) ?? known;
      }),
    );
    return subjects ?? {};
  }
}
