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
const status = document.querySelector("output")!;

function onProgress(progress: Progress): void {
  if (progress.phase === "waiting")
    status.value = `${progress.joined} of ${progress.needed} hospitals are here.`;
  else status.value = `${progress.phase}…`;
}

async function showRisks(client: Client): Promise<void> {
  const model = await client.model(TASK);
  const logits = await model.predict({ rows: PATIENTS });
  const items = PATIENTS.map((patient, row) => {
    const percent = Math.round(100 / (1 + Math.exp(-(logits[row] ?? 0))));
    const textContent = `Age ${patient.age}, ${patient["days in hospital"]} days in ${patient.ward}: ${percent}% come back`;
    return Object.assign(document.createElement("li"), { textContent });
  });
  document.querySelector("ul")!.replaceChildren(...items);
}

async function takePart(csv: File): Promise<void> {
  // `exclusive: false` lets four tabs play the four hospitals.
  const client = await connect(SERVER, { exclusive: false });
  picker.disabled = true;
  try {
    const { rounds } = await client.train(TASK, { csv }, { rounds: "all", onProgress });
    await showRisks(client);
    status.value = `Took part in ${rounds} rounds.`;
  } catch (error) {
    status.value = String(error);
    // So that the mended file can be picked again.
    picker.value = "";
  } finally {
    picker.disabled = false;
    client.close();
  }
}

picker.addEventListener("change", () => {
  if (picker.files?.[0]) void takePart(picker.files[0]);
});
