/** Writes the types of the admin API's replies for the dashboard, from the built binary's OpenAPI description. */

import { writeFileSync } from "node:fs";
import { join } from "node:path";

import { covey } from "./build.mjs";
import { Stop, main, output, root } from "./run.mjs";

export async function writeDashboardTypes() {
  const description = output(covey, ["openapi"]);
  if (!description) throw new Stop("`covey openapi` failed. Run `npm run build`.");
  const { components } = JSON.parse(description);
  // It may have been installed only now.
  const { compile } = await import("json-schema-to-typescript");
  const names = Object.keys(components.schemas);
  const properties = Object.fromEntries(
    names.map((name) => [name, { $ref: `#/components/schemas/${name}` }]),
  );
  const types = await compile({ type: "object", properties, required: names, components }, "Schemas", {
    additionalProperties: false,
  });
  writeFileSync(join(root, "aggregator", "dashboard", "openapi.d.ts"), types);
}

await main(import.meta.url, writeDashboardTypes);
