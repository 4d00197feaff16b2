/** What the page needs to know of a task in order to run it. */

import type { ConnectOptions, Data, Model } from "@covey/sdk";

/** The `round.clients` of both tasks that have cohorts. */
export const ROUND_CLIENTS = 6;

export interface Setting {
  server: string;
  backend: ConnectOptions["backend"];
  /** How many clients the tab runs, whoever else is there. */
  clients: number | undefined;
}

/** One client's part of the data. */
export interface Holding {
  /** Shown in the client's row. */
  summary: Node | string;
  /** Called for each round. */
  data: () => Data;
}

/** How the first values of an update are laid out as a picture: square tiles, in rows. */
export interface Tiling {
  side: number;
  columns: number;
  rows: number;
  caption: string;
}

/** What it takes to follow a task's model. */
export interface Scored {
  name: string;
  /** What accuracy is measured on, such as "2,000 test digits". */
  testSet: string;
  /** The share of the test set that a version gets right. */
  score(model: Model): Promise<number>;
  /** Takes a version over, to answer the visitor with. Versions come in any order. */
  adopt(model: Model): void;
  /** Drops the versions that it has taken over. */
  forget(): void;
}

export interface Task extends Scored {
  tiling: Tiling;
  /** Whether the visitor has data to train on. Until then the tab runs no client. */
  hasData(): boolean;
  /** Client 0 is the visitor, and the others are stand-ins. `left` fires when the client is removed. */
  hold(client: number, left: AbortSignal): Promise<Holding>;
}
