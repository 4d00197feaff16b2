/** Writes the types of the admin API's replies for the dashboard, from the built binary's OpenAPI description. */

import { writeFileSync } from "node:fs";
import { join } from "node:path";

import { covey } from "./build.mjs";
import { Stop, main, output, root } from "./run.mjs";

/** The text of a module that exports each schema under its name. */
export async function describedTypes() {
  const description = output(covey, ["openapi"]);
  if (!description) throw new Stop("`covey openapi` failed. Run `npm run build`.");
  // A reference with other keys beside it would become a copy of its type, under a numbered name.
  const { components } = JSON.parse(description, (_, value) =>
    value?.$ref ? { $ref: value.$ref.replace("components/schemas", "$defs") } : value,
  );
  // It may have been installed only now.
  const { compile } = await import("json-schema-to-typescript");
  const options = { additionalProperties: false, unreachableDefinitions: true };
  return compile({ type: "object", $defs: components.schemas }, "Schemas", options);
}

export async function writeDashboardTypes() {
  writeFileSync(join(root, "aggregator/server/dashboard/openapi.d.ts"), await describedTypes());
}

await main(import.meta.url, writeDashboardTypes);
