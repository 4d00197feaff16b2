/** `npm run lint`: formatters, linters and type checkers, with warnings as errors. `--built` trusts the last build. */

import { dirname } from "node:path";

import { build } from "./build.mjs";
import { crates } from "./crates.mjs";
import { writeDashboardTypes } from "./dashboard-types.mjs";
import { runPhases } from "./phases.mjs";
import { MYPY, ensurePython } from "./python.mjs";
import { Stop, main, output, run, runPackage } from "./run.mjs";
import { checkSchemas } from "./schemas.mjs";
import { WASM_TARGET, usePython } from "./setup.mjs";

const PYTHON_TOOLS = ["ruff==0.17.8", MYPY];
const PROJECTS = ["tools", "web-demo", "examples", "aggregator/server/dashboard"];

/** @returns {[string, () => unknown][]} */
function checks() {
  // With the release profile, clippy shares build scripts and macros with the binary.
  const clippy = (/** @type {string[]} */ selection) =>
    run("cargo", ["clippy", "--locked", "--release", "--keep-going", ...selection, "--", "-D", "warnings"]);
  // Clippy also checks the workspace's crates that these link into their wasm modules.
  const modules = crates()
    .filter(({ targets }) => targets.some(({ crate_types }) => crate_types.includes("cdylib")))
    .filter(({ name }) => name !== "covey-python")
    .map(({ name }) => `--package=${name}`);
  const python = output("git", ["ls-files", "*.py", "*.pyi", "*.ipynb"])?.split("\n");
  if (!python) throw new Stop("The Python files are listed with git, which failed.");
  const tool = usePython(PYTHON_TOOLS);
  return [
    ["rustfmt", () => run("cargo", ["fmt", "--all", "--check"])],
    ["rustfmt in fuzz/", () => run("cargo", ["fmt", "--manifest-path", "fuzz/Cargo.toml", "--check"])],
    ["clippy", () => clippy(["--workspace", "--all-targets"])],
    ["clippy for wasm", () => clippy([...modules, "--target", WASM_TARGET])],
    ["the generated Rust", checkSchemas],
    ["the dashboard's types", writeDashboardTypes],
    ["Prettier", () => runPackage("prettier", ["--check", "**/*.{js,jsx,mjs,ts,css,html}"])],
    ["ESLint", () => runPackage("eslint", ["--max-warnings", "0", "."])],
    ["tsc", () => PROJECTS.forEach((project) => runPackage("tsc", ["-p", project]))],
    ["ruff", () => run(tool("ruff"), ["check", ...python])],
    ["ruff's formatter", () => run(tool("ruff"), ["format", "--check", ...python])],
    ["mypy on scripts", () => checkScriptTypes(tool("mypy"), python)],
    ["mypy on the Python package", checkPackageTypes],
  ];
}

function checkPackageTypes() {
  ensurePython();
  run("python", ["-m", "mypy", "--config-file", "python/pyproject.toml", "python/covey"]);
}

/**
 * Folders are checked apart because their scripts share names, and without the frameworks that they import.
 * @param {string} mypy
 * @param {string[]} files
 */
function checkScriptTypes(mypy, files) {
  const scripts = files.filter((file) => file.endsWith(".py") && !file.startsWith("python/"));
  for (const folder of new Set(scripts.map(dirname))) {
    const own = scripts.filter((file) => dirname(file) === folder);
    run(mypy, ["--ignore-missing-imports", "--disallow-untyped-defs", ...own]);
  }
}

await main(import.meta.url, async () => {
  // This checks the SDK's types, and gives the demo and the dashboard their declarations.
  if (!process.argv.includes("--built")) build();
  await runPhases(async (phase) => {
    for (const [name, check] of checks()) await phase(name, check);
  });
});
