/** `npm run schemas`: regenerates the Rust for the FlatBuffers schema. It is committed, so builds need no flatc. */

import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { Stop, main, output, root, run } from "./run.mjs";
import { useConda } from "./setup.mjs";

/** The version of the `flatbuffers` crate. */
const FLATC = "25.12.19";
const committed = join(root, "shared", "src", "wire", "generated.rs");

function generate() {
  const ready = () => output("flatc", ["--version"])?.endsWith(FLATC);
  if (!ready()) useConda(`flatc-${FLATC}`, [`flatbuffers=${FLATC}`]);
  if (!ready())
    throw new Stop(`This needs flatc ${FLATC}, from conda-forge's \`flatbuffers\` or its own releases.`);
  const folder = mkdtempSync(join(tmpdir(), "covey-flatc-"));
  try {
    run("flatc", ["--rust", "-o", folder, "shared/schemas/covey.fbs"]);
    return readFileSync(join(folder, "covey_generated.rs"), "utf8");
  } finally {
    rmSync(folder, { recursive: true });
  }
}

export function checkSchemas() {
  if (generate() !== readFileSync(committed, "utf8"))
    throw new Stop(`${committed} is stale. Run \`npm run schemas\`.`);
}

await main(import.meta.url, () => writeFileSync(committed, generate()));
