/** The manual's links lead somewhere, and the README leads to every page. */

import assert from "node:assert/strict";
import { existsSync, readFileSync, readdirSync } from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";

import { output, root } from "../tools/run.mjs";

const prose = (page) => readFileSync(join(root, page), "utf8").replaceAll(/^ *```[^]*?^ *```/gm, "");

/** As GitHub names them. */
function anchors(page) {
  return Array.from(prose(page).matchAll(/^#+ (.+)/gm), ([, heading]) =>
    heading
      .toLowerCase()
      .replaceAll(/[^\p{L}\p{N} _-]/gu, "")
      .replaceAll(" ", "-"),
  );
}

/** Those that stay in the repository. */
function links(page) {
  return Array.from(prose(page).matchAll(/\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)/g), ([, path, anchor]) => ({
    file: path ? join(dirname(page), path) : page,
    anchor,
  }));
}

test("every link names a file, and a heading, that is there", () => {
  const broken = output("git", ["ls-files", "*.md"])
    .split("\n")
    .flatMap((page) =>
      links(page)
        .filter(
          ({ file, anchor }) => !existsSync(join(root, file)) || (anchor && !anchors(file).includes(anchor)),
        )
        .map(({ file, anchor = "" }) => `${page}: ${file}#${anchor}`),
    );
  assert.deepEqual(broken, []);
});

test("the README lists every page of the manual", () => {
  const listed = new Set(links("README.md").map(({ file }) => file));
  const pages = readdirSync(join(root, "docs")).filter((name) => name.endsWith(".md"));
  assert.deepEqual(
    pages.filter((name) => !listed.has(join("docs", name))),
    [],
  );
});
