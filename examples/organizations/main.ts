/** One organization: trains on the file that it picks until the task ends, then tries the model. */

import { type Client, type Progress, connect } from "@covey/sdk";

import "../page.css";

const SERVER = (import.meta.env.VITE_COVEY_URL as string | undefined) ?? "http://127.0.0.1:8470";
const TASK = "organizations";
const PATIENTS = [
  { age: 30, "days in hospital": 2, ward: "surgery" },
  { age: 80, "days in hospital": 12, ward: "cardiology" },
];

const picker = document.querySelector("input")!;
const status = document.querySelector<HTMLOutputElement>("#status")!;
const skipped = document.querySelector<HTMLOutputElement>("#skipped")!;
const source = document.querySelector("#source")!;
const risks = document.querySelector("ul")!;

function describe(progress: Progress): string {
  if (progress.phase === "waiting") return `${progress.joined} of ${progress.needed} hospitals are here.`;
  if (progress.phase === "held" && progress.cause === "paused")
    return "The task is paused. Training goes on when the operator resumes it.";
  return "cause" in progress ? `${progress.phase}: ${progress.cause}` : `${progress.phase}…`;
}

function onProgress(progress: Progress): void {
  if (progress.phase === "skipped")
    skipped.value = `Rows left out because they lack a value: ${progress.rows}.`;
  else status.value = describe(progress);
}

async function showRisks(client: Client): Promise<void> {
  const model = await client.model(TASK);
  if (!model.version) {
    source.textContent = "No round has trained the model, so there are no risks to show.";
    return model.dispose();
  }
  const logits = await model.predict({ rows: PATIENTS }).finally(() => model.dispose());
  const items = PATIENTS.map((patient, row) => {
    const percent = Math.round(100 / (1 + Math.exp(-(logits[row] ?? 0))));
    const textContent = `Age ${patient.age}, ${patient["days in hospital"]} days in ${patient.ward}: ${percent}% come back`;
    return Object.assign(document.createElement("li"), { textContent });
  });
  source.textContent = `Version ${model.version} of the shared model expects:`;
  risks.replaceChildren(...items);
}

async function takePart(csv: File): Promise<string> {
  // `exclusive: false` lets four tabs play the four hospitals.
  const client = await connect(SERVER, { exclusive: false });
  try {
    const { rounds, reason } = await client.train(TASK, { csv }, { rounds: "all", onProgress });
    await showRisks(client);
    const why = reason === "task-ended" ? "The task has ended." : `Training stopped (${reason}).`;
    return `Took part in ${rounds} rounds. ${why}`;
  } finally {
    client.close();
  }
}

picker.addEventListener("change", () => {
  const file = picker.files?.[0];
  if (!file) return;
  picker.disabled = true;
  for (const shown of [status, skipped, source, risks]) shown.replaceChildren();
  void takePart(file)
    .catch((error: unknown) => {
      // So that the mended file can be picked again.
      picker.value = "";
      return String(error);
    })
    .then((outcome) => {
      status.value = outcome;
      picker.disabled = false;
    });
});
