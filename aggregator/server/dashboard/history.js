/** A copy of one run's rounds, versions and evaluations, which a poll brings up to date with a small reply. */

import { call } from "./api.js";

/** @import { Evaluation, Round, TaskStatus, Version } from "./openapi.js" */

const PAGE = 1000;
/** A test score arrives a little after its version, so each poll reads this many versions again. */
const RECENT = 20;
/** A trainer may add metrics to any version, so all are read again after this many milliseconds. */
const STALE = 60_000;

/**
 * The other versions come from a push or an import, and share their round with the one before.
 * @param {{ origin: string }} version
 */
export const isTrained = ({ origin }) => origin === "start" || origin === "round";

export class History {
  /** @type {Map<number, Round>} By version, oldest first. */
  #rounds = new Map();
  /** @type {Map<number, Version>} */
  #versions = new Map();
  /** @type {Map<number, Evaluation>} */
  #evaluations = new Map();
  #run = "";
  #readWhole = 0;
  #path;

  /** @param {string} task */
  constructor(task) {
    this.#path = `tasks/${encodeURIComponent(task)}`;
  }

  /** @returns {Promise<{ status: TaskStatus, rounds: Round[], versions: Version[], evaluations: Evaluation[] }>} */
  async update() {
    // A poll that a restart overtakes then fills maps that nobody reads.
    const [rounds, versions, evaluations] = [this.#rounds, this.#versions, this.#evaluations];
    /** @type {TaskStatus} */
    let status;
    do {
      status = await call("GET", `${this.#path}?limit=${PAGE}&after=${[...rounds.keys()].at(-1) ?? 0}`);
      const run = `${status.created} ${status.run}`;
      if (run !== this.#run && versions.size + rounds.size) {
        [this.#rounds, this.#versions, this.#evaluations] = [new Map(), new Map(), new Map()];
        return this.update();
      }
      this.#run = run;
      for (const round of status.history) rounds.set(round.version, round);
    } while (status.history.length === PAGE);

    if (status.statistics) return { status, rounds: [], versions: [], evaluations: [] };

    const whole = !versions.size || performance.now() - this.#readWhole > STALE;
    let after = whole ? -1 : Math.max(-1, ([...versions.keys()].at(-1) ?? 0) - RECENT);
    /** @type {Version[]} */
    let page;
    do {
      const query = `run=${status.run}&limit=${PAGE}&after=${after}`;
      page = (await call("GET", `${this.#path}/versions?${query}`)).versions;
      for (const version of page) versions.set((after = version.version), version);
    } while (page.length === PAGE);
    if (whole) this.#readWhole = performance.now();

    const latest = status.evaluations ?? [];
    // A status has only the latest, so those between it and the known ones are read apart.
    after = [...evaluations.keys()].reduce((a, b) => Math.max(a, b), ([...versions.keys()][0] ?? 0) - 1);
    while (after + 1 < (latest[0]?.version ?? 0)) {
      /** @type {Evaluation[]} */
      const more = (await call("GET", `${this.#path}/evaluations?after=${after}`)).evaluations;
      for (const evaluation of more) evaluations.set(evaluation.version, evaluation);
      after = more.at(-1)?.version ?? Infinity;
    }
    for (const evaluation of latest) evaluations.set(evaluation.version, evaluation);
    return {
      status,
      rounds: [...rounds.values()],
      versions: [...versions.values()],
      evaluations: [...evaluations.values()],
    };
  }
}
