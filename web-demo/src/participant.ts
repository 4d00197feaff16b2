/** One client of the federation, and its row in the table. */

import { connect, type ConnectOptions, type Progress, type TrainResult } from "@covey/sdk";

import { PIXELS, SIDE, claimSlice, fetchDigits, type Digits } from "./mnist.js";

export interface Setting {
  server: string;
  task: string;
  slices: number;
  backend: ConnectOptions["backend"];
}

const SHOWN_DIGITS = 6;

function describe(progress: Progress): string {
  switch (progress.phase) {
    case "queued":
      return "Waiting for a place";
    case "downloading":
      return `Downloading version ${progress.version}`;
    case "training":
      return `Training, step ${progress.step} of ${progress.steps}`;
    case "waiting":
      return `Waiting: ${progress.joined} of ${progress.needed} have joined`;
    case "sharing":
      return "Sharing its secrets";
    case "uploading":
      return "Uploading under masks";
    case "unmasking":
      return "Helping to unmask the sum";
    case "committed":
      return `Counted in round ${progress.version}`;
    case "missed":
      return "Missed a round";
  }
}

function sample({ x }: Digits, slice: number): HTMLCanvasElement {
  const canvas = Object.assign(document.createElement("canvas"), {
    width: SIDE * SHOWN_DIGITS,
    height: SIDE,
  });
  canvas.role = "img";
  canvas.title = canvas.ariaLabel = `Digits from slice ${slice + 1}`;
  for (let digit = 0; digit < SHOWN_DIGITS; digit++) {
    const greys = [...x.subarray(digit * PIXELS, (digit + 1) * PIXELS)].map((ink) => 255 * (1 - ink));
    const image = new ImageData(
      new Uint8ClampedArray(greys.flatMap((grey) => [grey, grey, grey, 255])),
      SIDE,
    );
    canvas.getContext("2d")?.putImageData(image, digit * SIDE, 0);
  }
  return canvas;
}

/** Trains until the task ends or `signal` fires, and tells `onVersion` of each version that it meets. */
export async function participate(
  { server, task, slices, backend }: Setting,
  row: HTMLTableRowElement,
  signal: AbortSignal,
  onVersion: (version: number) => void,
): Promise<TrainResult> {
  const cell = (text: string) => Object.assign(row.insertCell(), { textContent: text });
  const cells = { data: cell(""), backend: cell("–"), rounds: cell("0"), step: cell("Starting") };
  const slice = await claimSlice(slices, signal);
  const digits = await fetchDigits(slice);
  cells.data.append(sample(digits, slice));

  const onProgress = (progress: Progress) => {
    cells.step.textContent = describe(progress);
    if (progress.phase === "training")
      cells.backend.textContent = progress.backend === "cpu" ? "CPU" : "WebGPU";
    if (progress.phase === "committed") cells.rounds.textContent = String(progress.rounds);
    if ("version" in progress) onVersion(progress.version);
  };
  const client = await connect(server, { backend });
  try {
    const result = await client.train(task, digits, { rounds: "all", signal, onProgress });
    onVersion(result.version);
    return result;
  } finally {
    cells.step.textContent = "Stopped";
    client.close();
  }
}
