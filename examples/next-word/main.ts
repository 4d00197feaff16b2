/** A visit: suggests words with the shared model, and trains it on the visitor's messages. */

import { type Progress, connect } from "@covey/sdk";

import "../page.css";

const SERVER = (import.meta.env.VITE_COVEY_URL as string | undefined) ?? "http://127.0.0.1:8470";
const TASK = "next-word";
const SCHEMA = "vocab-1";
const CONTEXT = 3;
const SAMPLES = [
  "see you tomorrow morning",
  "have a nice day",
  "i am on my way home",
  "sorry i am running late",
  "can we meet for lunch today",
  "i will call you later",
  "let me know how you are",
  "happy birthday to you",
  "let us meet at eight",
];

const messages = document.querySelector("textarea")!;
const beginning = document.querySelector("input")!;
const button = document.querySelector("button")!;
const status = document.querySelector("#status")!;

// Each visitor has written other things.
messages.value = ["thanks for your help", ...SAMPLES.filter(() => Math.random() < 0.7)].join("\n");

// Such as that the aggregator is not running.
addEventListener("error", ({ message }) => (status.textContent = message));

// `exclusive: false` makes each tab a visitor. Leave it out on a real site.
const client = await connect(SERVER, { exclusive: false });
let model = await client.model(TASK, { schema: SCHEMA });
const vocabulary = model.classes ?? [];
const ids = new Map(vocabulary.map((word, id) => [word, id]));

function split(text: string): string[] {
  return text.toLowerCase().match(/\p{L}+/gu) ?? [];
}

/** The id of each word, after enough padding to give the first one a context. */
function encode(text: string): number[] {
  return [...Array<number>(CONTEXT).fill(0), ...split(text).map((word) => ids.get(word) ?? 0)];
}

function examples(text: string): { x: Int32Array; y: Int32Array } {
  const windows = text
    .split("\n")
    .map(encode)
    .flatMap((line) =>
      line.slice(CONTEXT).map((next, at) => ({ before: line.slice(at, at + CONTEXT), next })),
    );
  return {
    x: Int32Array.from(windows.flatMap(({ before }) => before)),
    y: Int32Array.from(windows, ({ next }) => next),
  };
}

function showUnknownWords(): void {
  const unknown = new Set(split(messages.value).filter((word) => !ids.has(word)));
  document.querySelector("#unknown")!.textContent = unknown.size
    ? `The model knows ${vocabulary.length - 1} words, and cannot learn these: ${[...unknown].join(", ")}`
    : "";
}

async function suggest(): Promise<void> {
  document.querySelector("#source")!.textContent = model.version
    ? `Version ${model.version} of the shared model suggests:`
    : "The model is untrained, and guesses blindly:";
  const scores = await model.predict(Int32Array.from(encode(beginning.value).slice(-CONTEXT)));
  const known = vocabulary.map((word, id) => ({ word, score: scores[id] ?? 0 })).slice(1);
  const best = known.sort((a, b) => b.score - a.score).slice(0, 3);
  document.querySelector("#words")!.textContent = best.map(({ word }) => word).join(", ");
}

function onProgress(progress: Progress): void {
  status.textContent =
    progress.phase === "waiting"
      ? `Trained. ${progress.joined} of ${progress.needed} visitors are here; open more tabs.`
      : `${progress.phase}…`;
}

async function train(): Promise<string> {
  const { rounds, reason } = await client.train(TASK, examples(messages.value), {
    rounds: 3,
    // Nobody stays to wait for company.
    maxWait: 45_000,
    schema: SCHEMA,
    onProgress,
  });
  const old = model;
  model = await client.model(TASK, { schema: SCHEMA });
  old.dispose();
  await suggest();
  return `Took part in ${rounds} rounds (${reason}). The model is at version ${model.version}.`;
}

messages.addEventListener("input", showUnknownWords);
beginning.addEventListener("input", () => void suggest());
button.addEventListener("click", () => {
  button.disabled = true;
  void train()
    .catch(String)
    .then((outcome) => {
      status.textContent = outcome;
      button.disabled = false;
    });
});
showUnknownWords();
await suggest();
button.disabled = false;
