/** The second task: a CSV file that the visitor picks. The SDK reads it, as the task's `[data]` says. */

import { connect, type Model } from "@covey/sdk";

import { describe, download, element, say } from "./dom.js";
import { ROUND_CLIENTS, type Task } from "./task.js";

const NAME = "penguins";
const MOST_MEGABYTES = 5;
const FEWEST_ROWS = 30;
const TEST_EVERY = 5;

/** With a learning rate of zero, `fit` only reads the file and scores the model. */
async function evaluate(model: Model, csv: string): Promise<{ examples: number; accuracy?: number }> {
  return model.fit({ csv }, { learningRate: 0 }).finally(() => model.dispose());
}

/** Cuts a file into smaller ones, each under the same header. */
function deal(csv: string): Pick<Task, "hold" | "testSet" | "score"> {
  const lines = csv.match(/(?:"[^"]*"|[^\r\n])+/g) ?? [];
  const header = lines.splice(0, 1 + lines.findIndex((line) => /flipper.length.mm/i.test(line)));
  const rows = lines.filter((line) => /\w/.test(line));
  const test = rows.filter((_, i) => i % TEST_EVERY === 0);
  const training = rows.filter((_, i) => i % TEST_EVERY !== 0);
  const file = (part: string[]) => [...header, ...part].join("\n");
  return {
    hold(client) {
      const part = training.filter((_, i) => i % ROUND_CLIENTS === client);
      return Promise.resolve({ summary: `${part.length} rows`, data: () => ({ csv: file(part) }) });
    },
    testSet: "the test rows",
    score: async (model) => (await evaluate(model, file(test))).accuracy ?? 0,
  };
}

async function read(server: string, file: File): Promise<Task> {
  if (file.size > MOST_MEGABYTES * 1e6)
    throw new Error(`this page takes files of up to ${MOST_MEGABYTES} MB`);
  const [csv, client] = await Promise.all([file.text(), connect(server, { backend: "cpu" })]);
  // The whole file is checked before it is cut, so that an error names the row as the visitor sees it.
  const { examples } = await evaluate(await client.model(NAME).finally(() => client.close()), csv);
  if (examples < FEWEST_ROWS) throw new Error(`it takes ${FEWEST_ROWS} rows, and there are ${examples}`);
  say("file-status", `${file.name} has ${examples.toLocaleString("en")} rows.`);
  return {
    name: NAME,
    clients: ROUND_CLIENTS,
    mostClients: ROUND_CLIENTS,
    tiling: { side: 13, columns: 1, rows: 1, caption: "Each square is the change to one weight." },
    ...deal(csv),
  };
}

/** Sets up the card. `chosen` gets the task for each good file. */
export function setUpPenguins(server: string, chosen: (task: Task) => void): void {
  const open = (name: string, content: Promise<Blob>) => {
    say("file-error", "");
    content
      .then((blob) => read(server, new File([blob], name)))
      .then(chosen, (error: unknown) => say("file-error", `Cannot use ${name}: ${describe(error)}`));
  };
  const input = element<HTMLInputElement>("file");
  input.onchange = () => {
    const file = input.files?.[0];
    if (file) open(file.name, Promise.resolve(file));
    // So that the same file can be picked again, once it is mended.
    input.value = "";
  };
  element("sample").onclick = () =>
    open(
      "penguins.csv",
      download("penguins.csv").then((response) => response.blob()),
    );
}
