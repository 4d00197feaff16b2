/** Decides whether a client may train now. It runs beside the wasm module, which asks it. */

import { holderOf, type TurnState } from "./turn.js";

/** Whether the user has asked the browser to spare data. */
export function savesData(): boolean {
  const { navigator } = globalThis as { navigator?: { connection?: { saveData?: boolean } } };
  return navigator?.connection?.saveData === true;
}

export interface EligibilityRules {
  ignoreSaveData: boolean;
  /** Whether the call takes turns with other tabs. */
  takesTurns: boolean;
  hasHook: boolean;
  isWatched: boolean;
}

type Ask = (about: "mayTrain" | "echo" | "takeTurn" | "releaseTurn") => Promise<unknown>;

/** Serves one `train`, `evaluate` or `report` call. */
export class Eligibility {
  readonly #rules: EligibilityRules;
  readonly #ask: Ask;
  readonly #stop: AbortSignal;
  /** As the page last said. */
  #turn: TurnState | undefined;

  constructor(rules: EligibilityRules, ask: Ask, stop: AbortSignal) {
    this.#rules = rules;
    this.#stop = stop;
    // A question fails only once the call has been stopped.
    this.#ask = (about) => ask(about).catch(() => undefined);
    if (!rules.takesTurns) this.#turn = "shared";
  }

  /** Why the user or the app holds the client back, if so. `idle` says that it has no place in a round. */
  async hold(idle: boolean): Promise<"save-data" | "app" | undefined> {
    const { ignoreSaveData, hasHook } = this.#rules;
    if (!ignoreSaveData && savesData()) return "save-data";
    if (!hasHook || (await this.#ask("mayTrain"))) return undefined;
    // Another tab may well be allowed to, such as the visible one.
    if (idle && this.isAlone()) {
      this.#turn = undefined;
      await this.#ask("releaseTurn");
    }
    return "app";
  }

  async takeTurn(): Promise<boolean> {
    const turn = this.#turn;
    // A tab that still has its turn must not wait for the page's thread, which may be blocked.
    const isKept =
      typeof turn === "object" && (await holderOf(turn.name).catch(() => null)) === turn.clientId;
    if (!isKept && turn !== "shared") this.#turn = (await this.#ask("takeTurn")) as TurnState | undefined;
    return this.hasTurn();
  }

  hasTurn(): boolean {
    return this.#turn === "shared" || this.isAlone();
  }

  /** Whether every other client with this device state is known to be held. */
  isAlone(): boolean {
    return typeof this.#turn === "object";
  }

  /** Whether the app's own signal stopped the call. `close` may only mean that the page is going. */
  isWithdrawn(): boolean {
    return this.#stop.reason === "aborted";
  }

  /** A stop that the app made on hearing the last report arrives before this settles. */
  async heard(): Promise<void> {
    if (this.#rules.isWatched) await this.#ask("echo");
  }
}
