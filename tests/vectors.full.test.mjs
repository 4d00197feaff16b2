/** The protocol's test vectors, in Covey's Rust as wasm and through WebCrypto, in Node and Chromium. */

import assert from "node:assert/strict";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, before, describe, test } from "node:test";

import { target } from "../tools/build.mjs";
import { root, run } from "../tools/run.mjs";
import { WASM_TARGET, ensureRust } from "../tools/setup.mjs";
import { startBrowser } from "./support/browser.mjs";

const vectors = (name) => JSON.parse(readFileSync(join(root, "tests/vectors/data", `${name}.json`), "utf8"));

/** The crate in tests/vectors, as base64. Building it with the SDK reuses the SDK's dependencies. */
function buildChecks() {
  ensureRust();
  const packages = ["-p", "covey-wasm", "-p", "covey-vectors", "--example", "vectors"];
  run("cargo", ["build", "--locked", "--quiet", ...packages, "--profile", "wasm", "--target", WASM_TARGET]);
  const folder = mkdtempSync(join(tmpdir(), "covey-vectors-"));
  try {
    const module = join(target, WASM_TARGET, "wasm", "examples", "vectors.wasm");
    run("cargo", ["run", "--locked", "--quiet", "-p", "covey-bindgen", module, folder]);
    const [glue, wasm] = ["covey.js", "covey.wasm"].map((name) => readFileSync(join(folder, name), "base64"));
    return { glue, wasm };
  } finally {
    rmSync(folder, { recursive: true });
  }
}

/** Runs one of the module's checks, and counts its calls of WebCrypto's AES. */
async function runCheck({ glue, wasm, check }) {
  const module = await import(`data:text/javascript;base64,${glue}`);
  module.initSync({ module: Uint8Array.from(atob(wasm), (byte) => byte.charCodeAt(0)) });
  let calls = 0;
  const encrypt = crypto.subtle.encrypt.bind(crypto.subtle);
  crypto.subtle.encrypt = (...args) => (calls++, encrypt(...args));
  await module[check]();
  delete crypto.subtle.encrypt;
  return calls;
}

/** Derives each key and ciphertext of a cohort with WebCrypto alone. */
async function derive({ context, clients }) {
  const { subtle } = crypto;
  const bytes = (hex) => Uint8Array.from(hex.match(/../g), (pair) => parseInt(pair, 16));
  const hex = (buffer) => Array.from(new Uint8Array(buffer), (b) => b.toString(16).padStart(2, "0")).join("");
  const curve = { name: "ECDH", namedCurve: "P-256" };
  // PKCS #8 up to a P-256 private key's 32 bytes.
  const pkcs8 = "3041020100301306072a8648ce3d020106082a8648ce3d030107042730250201010420";
  const agree = async (own, other) =>
    subtle.deriveBits(
      { ...curve, public: await subtle.importKey("raw", bytes(other), curve, false, []) },
      await subtle.importKey("pkcs8", bytes(pkcs8 + own), curve, false, ["deriveBits"]),
      256,
    );
  const kdf = async (secret, purpose, ...ids) => {
    const parties = ids.map(
      (id) => hex(Uint32Array.of(id).buffer) + clients[id].keys.channel + clients[id].keys.mask,
    );
    const info = bytes(hex(new TextEncoder().encode(purpose)) + parties.join(""));
    const key = await subtle.importKey("raw", secret, "HKDF", false, ["deriveBits"]);
    return subtle.deriveBits({ name: "HKDF", hash: "SHA-256", salt: bytes(context), info }, key, 128);
  };
  const derived = [];
  for (const [id, client] of clients.entries()) {
    derived.push(hex(await kdf(bytes(client.seed_polynomial[0]), "self mask", id)));
    for (const other of client.neighbours) {
      const pair = [id, other.id].sort((a, b) => a - b);
      const mask = await kdf(await agree(client.key_polynomial[0], other.keys.mask), "pair mask", ...pair);
      const channel = await kdf(await agree(client.channel_key, other.keys.channel), "channel", id, other.id);
      const key = await subtle.importKey("raw", channel, "AES-GCM", false, ["encrypt"]);
      const shares = bytes(other.seed_share + other.key_share);
      const sealed = await subtle.encrypt({ name: "AES-GCM", iv: new Uint8Array(12) }, key, shares);
      derived.push(...[mask, channel, sealed].map(hex));
    }
  }
  return derived;
}

let checks, browser, page;
before(async () => {
  checks = buildChecks();
  browser = await startBrowser({ webgpu: false });
  page = await browser.tab();
});
after(() => browser?.close());

const hosts = {
  Node: (action, input) => action(input),
  Chromium: (action, input) => page.evaluate(action, input),
};
for (const [host, evaluate] of Object.entries(hosts)) {
  describe(`in ${host}`, () => {
    test("the Rust passes every vector as wasm", async () => {
      assert.equal(await evaluate(runCheck, { ...checks, check: "checkInRust" }), 0);
    });

    test("the SDK's masking through WebCrypto gives the vectors' uploads", async () => {
      assert.ok((await evaluate(runCheck, { ...checks, check: "checkThroughWebCrypto" })) > 0);
    });

    test("WebCrypto derives the vectors' keys and ciphertexts", async () => {
      for (const cohort of vectors("cohorts").filter(({ sum }) => sum)) {
        const expected = cohort.clients.flatMap(({ self_mask_key, neighbours }) => [
          self_mask_key,
          ...neighbours.flatMap((other) => [other.pair_mask_key, other.channel_key, other.sealed.ciphertext]),
        ]);
        assert.deepEqual(await evaluate(derive, cohort), expected, cohort.name);
      }
    });
  });
}
