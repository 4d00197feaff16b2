/** What the dashboard reads of the admin API's replies. */

export interface Round {
  round: number;
  version: number;
  time: string;
  clients: number;
  dropped: number;
  diverged: number;
  outliers: number;
  scaled_by?: number;
  dropped_by_step: Record<string, number>;
  seconds: Record<string, number>;
  /** These three are null under differential privacy. */
  examples: number | null;
  loss: number | null;
  accuracy: number | null;
  test_accuracy?: number | null;
  precision: string;
  upload_bytes: number;
  epsilon?: number | null;
}

export interface Version {
  version: number;
  round: number;
  origin: "start" | "round" | "push" | "import";
  metrics?: Record<string, number>;
  test_loss?: number | null;
  test_accuracy?: number | null;
}

export interface Failure {
  kind: string;
  round: number;
  cause: string;
  time: string;
}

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

export interface FieldSummary {
  count?: number;
  sum?: number;
  digits?: string;
  mean?: number;
  variance?: number;
  product?: number;
  logarithm?: number;
  minimum?: number;
  maximum?: number;
  quantiles?: Record<string, number>;
  histogram?: number[];
  edges?: number[];
  resolution?: number;
  errors?: Record<string, number>;
  frequent?: { text: string; count: number }[];
  elements?: FieldSummary[];
  by?: Record<string, FieldSummary>;
}

export interface Results {
  window: number;
  start?: string;
  end?: string;
  updated: string;
  cohorts: number;
  clients: number;
  noise?: number;
  warning?: string;
  fields: Record<string, FieldSummary>;
}

export interface Summary {
  name: string;
  created: string;
  state: string;
  run: number;
  round: number;
  rounds: number | null;
  version: number;
  published: number | null;
  test_accuracy?: number | null;
  last: Round | null;
  /** Only in a task with statistics. */
  reports?: number;
}

export interface Status extends Summary {
  queued: number;
  admitted: number;
  joined: number;
  diverged: number;
  history: Round[];
  failures: Failure[];
  task: {
    round: { clients: number; min_clients: number };
    data: { classes?: string[] | null };
    statistics?: { window: string | null } | null;
  };
  damage?: string[];
  mismatch?: string;
  next_task: object | null;
  privacy?: Privacy | null;
  evaluations?: Evaluation[];
  statistics?: Results[];
}

export interface ClusterNode {
  id: string;
  url: string;
  state: string;
  started: string;
  release: string;
  tasks: string[];
  cohorts: number;
  clients: number;
}
