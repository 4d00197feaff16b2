/** Tells what became of a round that a client left, as far as this tab's clients saw it. */

import { element, say } from "./dom.js";
import type { Event, Participant } from "./participant.js";

export function tell(
  text = "A round of six can lose one client, even in the middle of the protocol.",
  state = "",
): void {
  say("dropout", text);
  element("dropout").className = state;
}

export class Dropout {
  #survivors = 0;

  /**
   * A round that fails is run again under the same number. So only the `witnesses`, who were in the
   * leaver's own cohort, can say that it survived.
   */
  constructor(
    private readonly leaver: string,
    readonly round: number,
    private readonly witnesses: Set<Participant>,
  ) {
    this.#tellLeft(witnesses.size > 0 ? "" : "No other client of this tab was in that round.");
  }

  /** Returns whether the event shows that the round survived. */
  hear(from: Participant, event: Event): boolean {
    if (from.isMember || !this.witnesses.delete(from)) return false;
    if (event.phase === "committed" && event.version === this.round) {
      tell(
        `Round ${this.round} survived. ${this.leaver} left before uploading, so the others ` +
          `helped the server cancel its masks. Counted from this tab: ${++this.#survivors}.`,
        "survived",
      );
      return true;
    }
    if (this.witnesses.size === 0 && this.#survivors === 0)
      this.#tellLeft(
        event.phase === "missed"
          ? `This tab's other clients were not counted either: ${event.cause}`
          : "This tab's other clients left too, and did not see how it ended.",
      );
    return false;
  }

  #tellLeft(outcome: string): void {
    const left = `${this.leaver} left round ${this.round} after sharing secrets, before uploading.`;
    tell(`${left} ${outcome}`.trim(), "leaving");
  }
}
