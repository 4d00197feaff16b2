/** Imports run only downward: among the modules of each language, and among the crates. */

import assert from "node:assert/strict";
import { posix } from "node:path";
import { test } from "node:test";

import { describeCircle, findCircles, readSources } from "../tools/circles.mjs";
import { crates } from "../tools/crates.mjs";
import { output } from "../tools/run.mjs";

test("no modules import each other in a circle", () => {
  assert.equal(findCircles(readSources()).map(describeCircle).join("\n\n"), "");
});

const crate = (files) => ({ "lib.rs": "mod a; mod b;", "b.rs": "use crate::a::A; pub struct B;", ...files });
const A = "pub struct A;";

for (const [what, files, expected] of [
  ["a `use`", crate({ "a.rs": `use crate::b::B; ${A}` }), "a b"],
  ["a nested `use` tree", crate({ "a.rs": `use crate::{c::C, b::{\n  B as Other,\n}}; ${A}` }), "a b"],
  ["an inline path", crate({ "a.rs": "pub struct A(super::b::B);" }), "a b"],
  ["an imported module", crate({ "a.rs": "use crate::b::{self}; pub struct A(b::B);" }), "a b"],
  ["a glob", crate({ "a.rs": "use crate::b::*; pub struct A(B);" }), "a b"],
  [
    "a re-export",
    crate({ "lib.rs": "mod a; mod b; pub use b::B;", "a.rs": "pub struct A(crate::B);" }),
    "a b",
  ],
  [
    "a re-exported glob",
    crate({ "lib.rs": "mod a; mod b; pub use b::*;", "a.rs": "pub struct A(crate::B);" }),
    "a b",
  ],
  ["a descendant", crate({ "a/mod.rs": `mod deep; ${A}`, "a/deep.rs": "use crate::b::B;" }), "a b"],
  ["an inline module", crate({ "a.rs": `mod inner { fn f() { crate::b::B; } } ${A}` }), "a b"],
  [
    "three modules",
    crate({
      "lib.rs": "mod a; mod b; mod c;",
      "a.rs": `use crate::c::C; ${A}`,
      "c.rs": "pub struct C(crate::b::B);",
    }),
    "a b c",
  ],
  [
    "a parent and its child",
    { "main.rs": "mod a; struct Root; fn main() { a::run() }", "a.rs": "pub fn run() { super::Root; }" },
    "(itself) a",
  ],
  [
    "TypeScript's types",
    { "a.ts": 'import type {\n  B,\n} from "./b.js";', "b.ts": 'export * from "./a.js";' },
    "a.ts b.ts",
  ],
  ["JSDoc", { "a.js": 'import "./b.js";', "b.js": '/** @type {import("./a.js").A} */' }, "a.js b.js"],
  [
    "folders of JavaScript",
    { "a/one.mjs": 'await import("../b/one.mjs");', "b/one.mjs": "", "b/two.mjs": 'import "../a/one.mjs";' },
    "a b",
  ],
  [
    "Python's scripts",
    { "a.py": "import os, b as other", "b.py": "def f():\n    from a import g" },
    "a.py b.py",
  ],
  [
    "a Python package",
    { "p/a.py": "from . import (\n    b,\n)", "p/b.py": "from p.a import A" },
    "a.py b.py",
  ],
]) {
  test(`a circle is found through ${what}`, () => {
    const circles = findCircles(new Map(Object.entries(files)));
    const members = (circle) => [...circle.keys()].map((module) => posix.basename(module)).join(" ");
    assert.deepEqual(circles.map(members), [expected]);
  });
}

test("a circle's description names the imports that close it", () => {
  const [circle] = findCircles(new Map(Object.entries(crate({ "a.rs": "pub struct A(crate::b::B);" }))));
  assert.equal(describeCircle(circle), "A circle of 2 in lib.rs:\n  a -> b  (a.rs: B)\n  b -> a  (b.rs: A)");
});

test("comments, strings, a parent's re-exports and a module's own tests make no circle", () => {
  const files = crate({
    "lib.rs": "mod a; mod b; pub use a::A; pub const LIMIT: u8 = 1;",
    "a.rs": `/// Unlike [crate::b::B].
      pub struct A([u8; crate::LIMIT]);
      const TEXTS: (char, &str, &str) = ('"', "crate::b::B", r#"" crate::b::B "#);
      #[cfg(test)]
      mod tests { use super::*; fn f() { A; } }`,
  });
  assert.deepEqual(findCircles(new Map(Object.entries(files))), []);
});

test("a native module of Python is known by its stub, and is not taken for its package", () => {
  const files = { "p/__init__.py": "from .a import A", "p/a.py": "from . import b", "p/b.pyi": "" };
  assert.deepEqual(findCircles(new Map(Object.entries(files))), []);
});

/** From the bottom up, each of the product's crates with those that it may reach. Tests may use more. */
const BELOW = {};
for (const [name, ...used] of [
  ["vector"],
  ["kernels"],
  ["shared", "vector"],
  ["engine", "kernels"],
  ["model", "engine", "shared"],
  ["client", "shared"],
  ["sdk", "client", "model"],
  ["wasm", "sdk"],
  ["rounds", "shared"],
  ["store", "rounds"],
  ["helper", "store"],
  ["server", "helper", "model"],
  ["aggregator", "server", "sdk"],
  ["python", "aggregator"],
])
  BELOW[`covey-${name}`] = used.flatMap((each) => [`covey-${each}`, ...BELOW[`covey-${each}`]]);

test("a crate depends only on those below it: the server on no client, and the client on no engine", () => {
  const isProduct = ({ manifest_path }) => !/\/(tests|tools)\/[^/]+\/Cargo\.toml$/.test(manifest_path);
  const product = crates().filter(isProduct);
  assert.deepEqual(product.map(({ name }) => name).sort(), Object.keys(BELOW).sort());
  for (const { name, dependencies } of product) {
    const used = dependencies.filter(({ kind }) => kind !== "dev").map((each) => each.name);
    const upward = used.filter((each) => each.startsWith("covey-") && !BELOW[name].includes(each));
    assert.deepEqual(upward, [], `what ${name} may not depend on`);
  }
});

test("the rounds reach no runtime, database or HTTP library", () => {
  const tree = output("cargo", ["tree", "--locked", "-p", "covey-rounds", "--edges=normal", "--prefix=none"]);
  assert.match(tree, /^covey-shared /m);
  assert.doesNotMatch(tree, /^(tokio|sqlx|axum|hyper|reqwest|object_store)\b/m);
});
