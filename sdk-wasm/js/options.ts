/** Checks options where they are given, so that a mistake names its key. */

import { CoveyError } from "./error.js";

type Rule = [expected: string, accepts: (value: unknown) => boolean];

const LARGEST_COUNT = 2 ** 32 - 1;

function number(expected: string, accepts: (value: number) => boolean): Rule {
  return [expected, (value) => typeof value === "number" && accepts(value)];
}

function count(least: number): Rule {
  return number(
    `a whole number from ${least}`,
    (n) => Number.isInteger(n) && n >= least && n <= LARGEST_COUNT,
  );
}

function ofType(...types: string[]): Rule {
  return [`a ${types.join(" or a ")}`, (value) => types.includes(typeof value)];
}

const text = ofType("string");
const flag = ofType("boolean");
const backend: Rule = [
  '"auto", "webgpu" or "cpu"',
  (value) => value === "auto" || value === "webgpu" || value === "cpu",
];
const signal: Rule = [
  "an AbortSignal",
  (value) => typeof (value as AbortSignal | null)?.aborted === "boolean",
];
const watched = { signal, onProgress: ofType("function") };
const session = {
  maxWait: number("a number of milliseconds", (n) => n >= 0),
  schema: text,
  mayTrain: ofType("function"),
  ignoreSaveData: flag,
  ...watched,
};

const patterns: Rule = [
  "a list of names",
  (value) => Array.isArray(value) && value.every((name) => typeof name === "string"),
];

/** A compressed point of P-256. */
const isKey = (key: unknown) => typeof key === "string" && /^A[g-z\d_-][\w-]{42}$/.test(key);
const keys: Rule = [
  "the key that `covey helper` prints, or a list of such keys",
  (value) => (Array.isArray(value) ? value.length > 0 && value.every(isKey) : isKey(value)),
];

const RULES = {
  connect: {
    helper: keys,
    token: ofType("string", "function"),
    backend,
    policy: ["an object", () => true],
    account: text,
    exclusive: flag,
    stateDir: text,
    tableCacheBytes: number("a number of bytes", (n) => n >= 0),
  },
  policy: {
    minClients: count(2),
    minCollusion: number("at least 0 and below 1", (n) => n >= 0 && n < 1),
    maxEpsilon: number("a positive number", (n) => n > 0),
    maxDelta: number("above 0 and below 1", (n) => n > 0 && n < 1),
    allowExact: flag,
    allowCentral: flag,
    allowHttp: flag,
    allowTables: flag,
    allowShardFetch: flag,
    allowStrings: flag,
  },
  loadModel: { backend },
  train: {
    rounds: ['a whole number from 1, or "all"', (value) => value === "all" || count(1)[1](value)],
    preview: number("a whole number from 1 to 65536", (n) => Number.isInteger(n) && n >= 1 && n <= 65_536),
    ...session,
  },
  evaluate: { version: count(0), ...session },
  report: session,
  model: { version: count(0), schema: text },
  fit: {
    loss: [
      "a name, or { output: NAME }",
      (value) =>
        typeof value === "string" || typeof (value as { output?: unknown } | null)?.output === "string",
    ],
    output: text,
    ignoreLabel: number("a whole number", (n) => (n | 0) === n),
    momentum: number("at least 0 and below 1", (n) => n >= 0 && n < 1),
    weightDecay: number("a finite number from 0", (n) => n >= 0 && n < Infinity),
    maxGradNorm: number("a positive number", (n) => n > 0),
    proximal: number("a finite number from 0", (n) => n >= 0 && n < Infinity),
    freeze: patterns,
    trainable: patterns,
    optimizer: text,
    learningRate: number("a finite number from 0", (n) => n >= 0 && n < Infinity),
    epochs: count(1),
    batchSize: count(1),
    shuffle: flag,
    maxSteps: ["a whole number from 1, or Infinity", (value) => value === Infinity || count(1)[1](value)],
    seed: count(0),
    ...watched,
  },
  predict: { output: text },
} satisfies Record<string, Record<string, Rule>>;

function invalid(message: string): CoveyError {
  return new CoveyError("invalid-options", message);
}

export function checkOptions(call: keyof typeof RULES, options: unknown): void {
  if (typeof options !== "object" || options === null)
    throw invalid(`the options of \`${call}\` must be an object`);
  const rules = new Map<string, Rule>(Object.entries(RULES[call]));
  for (const [key, value] of Object.entries(options)) {
    const rule = rules.get(key);
    if (!rule) throw invalid(`\`${call}\` has no option \`${key}\`; it has ${[...rules.keys()].join(", ")}`);
    if (value !== undefined && !rule[1](value)) throw invalid(`\`${key}\` must be ${rule[0]}`);
  }
}

/** One spelling of a server's address, which names its storage and its locks. */
export function serverAddress(server: string | URL): string {
  try {
    const url = new URL(server);
    if (/^https?:$/.test(url.protocol) && !url.username && !url.password)
      return url.origin + url.pathname.replace(/\/$/, "");
  } catch {
    // The message below fits this too.
  }
  throw invalid("the server's URL must begin with http:// or https://, and hold no user name or password");
}

export function checkName(name: unknown): void {
  if (typeof name !== "string") throw invalid("a kept model goes by a name, which must be a string");
}

export function checkTask(task: unknown): void {
  // Dots alone would be read as another path.
  if (typeof task !== "string" || /^\.*$/.test(task)) throw invalid("the task must be given by its name");
}
