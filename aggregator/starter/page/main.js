/** Trains the task on a CSV file that stays in this browser. */

import { connect } from "@covey/sdk";

// Any other machine needs https://, and a task with [privacy] and larger rounds, or else this option of
// `connect`: policy: { allowExact: true, minClients: 3 }. The README has both.
const SERVER = "http://127.0.0.1:8470";
const TASK = "starter";

const picker = /** @type {HTMLInputElement} */ (document.querySelector("input"));
const button = /** @type {HTMLButtonElement} */ (document.querySelector("button"));
const status = /** @type {HTMLOutputElement} */ (document.querySelector("output"));

/** @param {import("@covey/sdk").Progress} progress */
function onProgress(progress) {
  status.value =
    progress.phase === "waiting"
      ? `Trained. ${progress.joined} of ${progress.needed} clients are here; open more tabs.`
      : `${progress.phase}…`;
}

async function train() {
  // `exclusive: false` makes each tab a client. Leave it out for real visitors.
  const client = await connect(SERVER, { exclusive: false });
  try {
    const csv = picker.files?.[0] ?? (await (await fetch("sample.csv")).blob());
    const { rounds, reason, version } = await client.train(TASK, { csv }, { rounds: 5, onProgress });
    return `Took part in ${rounds} rounds (${reason}). The shared model is at version ${version}.`;
  } finally {
    client.close();
  }
}

button.addEventListener("click", async () => {
  button.disabled = true;
  status.value = await train().catch(String);
  button.disabled = false;
});
button.disabled = false;
