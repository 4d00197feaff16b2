/** `npm run lint`: formatters, linters and type checkers, with warnings as errors. `--built` trusts the last build. */

import { dirname } from "node:path";

import { build } from "./build.mjs";
import { writeDashboardTypes } from "./dashboard-types.mjs";
import { Stop, main, output, run, runPackage } from "./run.mjs";
import { checkSchemas } from "./schemas.mjs";
import { WASM_TARGET, usePython } from "./setup.mjs";

const PYTHON_TOOLS = ["ruff==0.17.8", "mypy==2.5.0"];

function lintRust() {
  run("cargo", ["fmt", "--all", "--check"]);
  run("cargo", ["fmt", "--manifest-path", "fuzz/Cargo.toml", "--check"]);
  // With the release profile, clippy shares build scripts and macros with the binary.
  const clippy = ["clippy", "--locked", "--release"];
  run("cargo", [...clippy, "--workspace", "--all-targets", "--", "-D", "warnings"]);
  const wasm = ["sdk", "model", "engine", "shared", "vectors"].flatMap((name) => ["-p", `covey-${name}`]);
  run("cargo", [...clippy, ...wasm, "--target", WASM_TARGET, "--", "-D", "warnings"]);
  checkSchemas();
}

function lintJavaScript() {
  runPackage("prettier", ["--check", "**/*.{js,jsx,mjs,ts,css,html}"]);
  runPackage("eslint", ["--max-warnings", "0", "."]);
  for (const project of ["tools", "web-demo", "examples", "aggregator/server/dashboard"])
    runPackage("tsc", ["-p", project]);
}

function lintPython() {
  const tool = usePython(PYTHON_TOOLS);
  const files = output("git", ["ls-files", "*.py"])?.split("\n");
  if (!files) throw new Stop("The Python files are listed with git, which failed.");
  run(tool("ruff"), ["check", ...files]);
  run(tool("ruff"), ["format", "--check", ...files]);
  // Folders are checked apart because their scripts share names. PyTorch is too large to install for this.
  for (const folder of new Set(files.map(dirname))) {
    run(tool("mypy"), [
      "--ignore-missing-imports",
      "--disallow-untyped-defs",
      ...files.filter((file) => dirname(file) === folder),
    ]);
  }
}

await main(import.meta.url, async () => {
  // This checks the SDK's types, and gives the demo and the dashboard their declarations.
  if (!process.argv.includes("--built")) build();
  await writeDashboardTypes();
  lintRust();
  lintJavaScript();
  lintPython();
});
