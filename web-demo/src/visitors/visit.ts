/** One visitor, from its arrival until it is gone. A site needs only the calls to `connect` and `train`. */

import { connect, type Progress } from "@covey/sdk";

import { element, make } from "../dom.js";
import { showPreview, valuesShown } from "../masks.js";
import { picture, type Digit } from "../mnist.js";
import { TASK, UPDATE, type Prepare } from "./task.js";

export interface Site {
  server: string;
  prepare: Prepare;
}

const LISTED = 4;
/** Only one visitor in so many shows its update, so that the picture stays long enough to be seen. */
const PREVIEW_EVERY = 20;

const STEPS: Partial<Record<Progress["phase"], string>> = {
  downloading: "Getting the model",
  training: "Training",
  uploading: "Uploading",
  offline: "No server; retrying",
};

function addRow(name: string, digits: Digit[]): HTMLElement {
  const step = make("span", {}, "Arriving");
  const list = element("visitors");
  list.prepend(make("li", {}, make("b", {}, name), picture(digits, `The digits of ${name}`), step));
  list.children[LISTED]?.remove();
  return step;
}

/** Gives the reason for which its call of `train` ended. */
export async function visit(
  { server, prepare }: Site,
  number: number,
  digits: Digit[],
  signal: AbortSignal,
): Promise<string> {
  const name = `Visitor ${number.toLocaleString("en")}`;
  const step = addRow(name, digits);
  const onProgress = (progress: Progress) => {
    step.textContent = STEPS[progress.phase] ?? step.textContent;
    if (progress.phase === "uploading" && progress.preview)
      showPreview(UPDATE, `for ${name.toLowerCase()}`, progress.preview);
  };
  const preview = number % PREVIEW_EVERY === 1 ? valuesShown(UPDATE) : undefined;
  // A browser takes part once. The account makes this visitor a stranger to all the others.
  const client = await connect(server, { backend: "cpu", account: crypto.randomUUID() });
  let hasUploaded = false;
  try {
    const options = { signal, preview, onProgress, ignoreSaveData: true };
    const { rounds, reason } = await client.train(TASK, prepare(digits), options);
    hasUploaded = rounds > 0;
    return reason;
  } finally {
    Object.assign(
      step,
      hasUploaded ? { textContent: "Uploaded and gone", className: "gone" } : { textContent: "Left" },
    );
    client.close();
    void client.forget().catch(() => undefined);
  }
}
