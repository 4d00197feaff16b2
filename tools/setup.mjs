/** Finds or installs what the build and the tests need, or says exactly what to install. */

import { createHash } from "node:crypto";
import { existsSync, readFileSync, readdirSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { delimiter, join } from "node:path";

import { Stop, output, root, run } from "./run.mjs";

export const WASM_TARGET = "wasm32-unknown-unknown";
const LEAST_RUST_MINOR = 95;
const CONDA_RUST = "1.96.0";

/** Tools are shared between checkouts. */
export const cache = join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "covey");

/** @param {string} folder */
export function putOnPath(folder) {
  process.env.PATH = folder + delimiter + (process.env.PATH ?? "");
}

/**
 * Puts conda-forge packages on the PATH, installing them first if micromamba is there to do it.
 * @param {string} name
 * @param {string[]} packages
 * @param {string} [folder]
 */
export function useConda(name, packages, folder = cache) {
  const prefix = join(folder, name);
  if (!existsSync(join(prefix, "bin")) && output("micromamba", ["--version"])) {
    console.log(`Installing ${packages.join(" ")} into ${prefix}`);
    run("micromamba", [
      "create",
      "--quiet",
      "--yes",
      "--prefix",
      prefix,
      "--channel",
      "conda-forge",
      ...packages,
    ]);
  }
  putOnPath(join(prefix, "bin"));
}

/**
 * Puts a Python from conda-forge on the PATH, with PyPI's packages added. Gives its folder, unless micromamba is missing.
 * @param {string} label
 * @param {string[]} conda
 * @param {string[]} pip
 */
export function useCondaPython(label, conda, pip) {
  const versions = [...conda, ...pip].join(" ");
  const name = `${label}-${createHash("sha256").update(versions).digest("hex").slice(0, 8)}`;
  useConda(name, [...conda, "pip"]);
  const prefix = join(cache, name);
  const python = join(prefix, "bin", "python");
  if (!existsSync(python)) return undefined;
  if (!existsSync(join(prefix, "installed"))) {
    run(python, ["-m", "pip", "install", "--quiet", "--no-compile", ...pip]);
    writeFileSync(join(prefix, "installed"), "");
  }
  return prefix;
}

/**
 * Installs Python packages in an environment of their own. Gives the path of a program in it.
 * @param {string[]} packages
 * @returns {(program: string) => string}
 */
export function usePython(packages) {
  const environment = join(cache, packages.join("-").replaceAll("=", ""));
  const path = (/** @type {string} */ program) => join(environment, "bin", program);
  const done = join(environment, "installed");
  if (!existsSync(done)) {
    run("python3", ["-m", "venv", environment]);
    run(path("pip"), ["install", "--quiet", ...packages]);
    writeFileSync(done, "");
  }
  return path;
}

/**
 * Installs Debian packages, where that takes no password.
 * @param {string[]} packages
 */
export function tryApt(packages) {
  if (process.getuid?.() !== 0 || !output("apt-get", ["--version"])) return;
  console.log(`Installing ${packages.join(" ")}`);
  run("apt-get", ["update", "-qq"]);
  run("env", ["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-y", "-qq", ...packages]);
}

/**
 * @param {string} path
 * @returns {Record<string, { version?: string, optional?: boolean }>}
 */
function lockedPackages(path) {
  return existsSync(path) ? JSON.parse(readFileSync(path, "utf8")).packages : {};
}

/** Installs what a folder's lock file lists, unless it is all there. */
export function ensurePackages(folder = root) {
  const installed = lockedPackages(join(folder, "node_modules", ".package-lock.json"));
  const missing = Object.entries(lockedPackages(join(folder, "package-lock.json"))).some(
    ([path, { version, optional }]) => path && !optional && installed[path]?.version !== version,
  );
  if (missing) run("npm", ["ci", "--prefix", folder, "--include=dev", "--ignore-scripts"]);
}

function rustIsRecent() {
  return Number(output("rustc", ["--version"])?.match(/ 1\.(\d+)/)?.[1]) >= LEAST_RUST_MINOR;
}

function rustIsReady() {
  const libraries = output("rustc", ["--print", "target-libdir", "--target", WASM_TARGET]);
  return rustIsRecent() && libraries !== undefined && existsSync(libraries);
}

export function ensureRust() {
  const conda = `rust-${CONDA_RUST}`;
  // Once conda's toolchain has been needed, rustup is not asked again.
  if (!rustIsReady() && rustIsRecent() && !existsSync(join(cache, conda))) {
    output("rustup", ["target", "add", WASM_TARGET]);
  }
  if (!rustIsReady()) useConda(conda, [`rust=${CONDA_RUST}`, `rust-std-${WASM_TARGET}=${CONDA_RUST}`]);
  if (!rustIsReady()) {
    throw new Stop(
      `Covey needs Rust 1.${LEAST_RUST_MINOR} or later with the wasm target. Install rustup from https://rustup.rs, ` +
        `then run:\n  rustup update stable && rustup target add ${WASM_TARGET}`,
    );
  }
}

/**
 * The first of these programs on the PATH, or else the app at that path of a Mac.
 * @param {string[]} names
 * @param {string} app
 */
function findBrowser(names, app) {
  const folders = (process.env.PATH ?? "").split(delimiter);
  return [...names.flatMap((name) => folders.map((folder) => join(folder, name))), app].find(existsSync);
}

/** @returns {string | undefined} */
export function findChromium() {
  const app = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome";
  return process.env.CHROMIUM || findBrowser(["chromium", "chromium-browser", "google-chrome"], app);
}

/** @returns {string | undefined} */
export function findFirefox() {
  const app = "/Applications/Firefox.app/Contents/MacOS/firefox";
  return process.env.FIREFOX || findBrowser(["firefox", "firefox-esr"], app);
}

export function ensureFirefox() {
  if (!findFirefox()) tryApt(["firefox-esr"]);
  if (!findFirefox())
    throw new Stop(
      "The tests need Firefox. Run `sudo apt-get install firefox-esr`, or set FIREFOX to its path.",
    );
}

export function ensureChromium() {
  if (!findChromium()) tryApt(["chromium"]);
  if (!findChromium()) {
    throw new Stop(
      "This needs Chromium or Chrome. Run `sudo apt-get install chromium`, or set CHROMIUM to its path.",
    );
  }
}

/** The native GPU tests need a Vulkan driver on Linux. Mesa's includes one that runs on the CPU. */
export function ensureVulkan() {
  const folders = ["/usr/share/vulkan/icd.d", "/etc/vulkan/icd.d"];
  const found = () => folders.some((folder) => existsSync(folder) && readdirSync(folder).length > 0);
  if (process.platform !== "linux" || found()) return;
  tryApt(["mesa-vulkan-drivers", "libvulkan1"]);
  if (!found())
    throw new Stop("The GPU tests need a Vulkan driver. Run `sudo apt-get install mesa-vulkan-drivers`.");
}

/**
 * Gives the path of libfaketime, with which tests move a server's clock.
 * @returns {string}
 */
export function useFakeTime() {
  const folders = ["/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/lib"];
  const find = () => folders.map((folder) => join(folder, "faketime/libfaketimeMT.so.1")).find(existsSync);
  if (!find()) tryApt(["libfaketime"]);
  const path = find();
  if (!path)
    throw new Stop("The tests of a wrong clock need libfaketime. Run `sudo apt-get install libfaketime`.");
  return path;
}
