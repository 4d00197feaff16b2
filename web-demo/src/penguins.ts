/** The second task: a CSV file that the visitor picks. The SDK reads it, as the task's `[data]` says. */

import { connect, type Data, type FitResult, type Model } from "@covey/sdk";

import { Answer } from "./answer.js";
import { describe, download, element, say } from "./dom.js";
import type { Setting, Task } from "./task.js";

const NAME = "penguins";
const MOST_MEGABYTES = 5;
/** The task's `max_steps` times its `batch_size`. */
const ROUND_ROWS = 160;

/** The penguins that are not in the sample. */
interface Others {
  test: object[];
  standIns: object[][];
}

/** With a learning rate of zero, `fit` only reads the data and scores the model. */
function evaluate(model: Model, data: Data): Promise<FitResult> {
  return model.fit(data, { learningRate: 0, epochs: 1 });
}

function countRows(rows: number): string {
  return `${rows.toLocaleString("en")} ${rows === 1 ? "row" : "rows"}`;
}

/** Gives the file's bytes and its number of rows, once the SDK has read it without an error. */
async function read(server: string, file: Blob): Promise<{ csv: ArrayBuffer; rows: number }> {
  if (file.size > MOST_MEGABYTES * 1e6)
    throw new Error(`this page takes files of up to ${MOST_MEGABYTES} MB`);
  const csv = await file.arrayBuffer();
  const client = await connect(server, { backend: "cpu" });
  const model = await client.model(NAME).finally(() => client.close());
  const { examples } = await evaluate(model, { csv }).finally(() => model.dispose());
  return { csv, rows: examples };
}

/** `chosen` gets the visitor's data for each good file. */
function setUpPicker(setting: Setting, chosen: (csv: ArrayBuffer, rows: number) => void): void {
  let picks = 0;
  async function open(name: string, file: Promise<Blob>): Promise<void> {
    const pick = ++picks;
    say("file-error", "");
    try {
      const { csv, rows } = await read(setting.server, await file);
      if (pick !== picks) return;
      const drawn = rows > ROUND_ROWS ? ` Each round draws ${ROUND_ROWS} of them.` : "";
      say("file-status", `${name} has ${countRows(rows)}.${drawn}`);
      chosen(csv, rows);
    } catch (error) {
      if (pick === picks) say("file-error", `Cannot use ${name}: ${describe(error)}`);
    }
  }
  const input = element<HTMLInputElement>("file");
  input.onchange = () => {
    const file = input.files?.[0];
    if (file) void open(file.name, Promise.resolve(file));
    // So that the same file can be picked again, once it is mended.
    input.value = "";
  };
  const sample = async () => (await download("penguins.csv")).blob();
  element("sample").onclick = () => open("penguins.csv", sample());
}

/** Sets up the card. `ready` is called for the first good file. A later one takes its place from the next round. */
export async function setUpPenguins(setting: Setting, ready: () => void): Promise<Task> {
  const { test, standIns } = (await (await download("penguins.json")).json()) as Others;
  const answer = new Answer();
  const summary = new Text();
  let own: Data | undefined;
  setUpPicker(setting, (csv, rows) => {
    const isFirst = !own;
    own = { csv };
    summary.data = countRows(rows);
    if (isFirst) ready();
  });
  return {
    name: NAME,
    tiling: { side: 13, columns: 1, rows: 1, caption: "Each square is the change to one weight." },
    hasData: () => own !== undefined,
    hold(client) {
      if (client === 0) return Promise.resolve({ summary, data: () => own as Data });
      const rows = standIns[client % standIns.length] ?? [];
      return Promise.resolve({ summary: countRows(rows.length), data: () => ({ rows }) });
    },
    testSet: `${test.length} test penguins`,
    score: async (model) => (await evaluate(model, { rows: test })).accuracy ?? 0,
    adopt: (model) => answer.adopt(model),
    forget: () => answer.forget(),
  };
}
