/**
 * The admin API's replies. `npm run lint` writes openapi.d.ts from the OpenAPI description, and this
 * adds what the dashboard reads of the objects that the description leaves open.
 */

import type { Schemas } from "./openapi.js";

export type ClusterNode = Schemas["NodeStatus"];
export type Failure = Schemas["Failure"];
export type FieldSummary = Schemas["FieldSummary"];
export type Results = Schemas["Results"];
export type Round = Schemas["Round"];
export type Summary = Schemas["Summary"];
export type Version = Schemas["Version"];

export interface Privacy {
  epsilon: number | null;
  max_epsilon: number | null;
  delta: number;
  participations: number;
  max_participations: number | null;
  unnoised_cohorts: number;
}

export interface Evaluation {
  version: number;
  clients: number;
  examples: number;
  loss: number;
  accuracy: number | null;
  auc: number | null;
  auc_error: number | null;
  confusion: number[][] | null;
}

export interface Status extends Omit<Schemas["TaskStatus"], "task" | "privacy" | "evaluations"> {
  task: {
    round: { clients: number; min_clients: number };
    data: { classes?: string[] | null };
    statistics?: { window: string | null } | null;
  };
  privacy: Privacy | null;
  evaluations: Evaluation[];
}
