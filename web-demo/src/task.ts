/** What the page needs to know of a task in order to run it. */

import type { ConnectOptions, Data, Model } from "@covey/sdk";

/** The `round.clients` of both tasks, so that one tab alone fills a round. */
export const ROUND_CLIENTS = 6;

export interface Setting {
  server: string;
  backend: ConnectOptions["backend"];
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

export interface Task {
  name: string;
  /** How many clients the tab starts with, and the most that it may have. */
  clients: number;
  mostClients: number;
  tiling: Tiling;
  /** Client 0 is the visitor. `left` fires when the client is removed. */
  hold(client: number, left: AbortSignal): Promise<Holding>;
  /** What accuracy is measured on, such as "2,000 test digits". */
  testSet: string;
  /** The share of the test set that a version gets right. The task now owns the model. */
  score(model: Model): Promise<number>;
}
