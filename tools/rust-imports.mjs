/** Reads which module of a Rust crate uses which, following each name to the module that defines it. */

import { posix } from "node:path";

/**
 * @typedef {import("./file-imports.mjs").Import} Import
 * @typedef {object} Module
 * @property {string[]} id Its crate's root file, then its path in the crate.
 * @property {string} file
 * @property {Module | undefined} parent
 * @property {Map<string, Module>} children
 * @property {{ name: string, path: string[] }[]} uses The leaves of its `use` trees. A glob's name is `*`.
 * @property {Set<string>} items The names that it defines.
 * @property {string} code What is left without comments, literals, `use` trees and child modules.
 */

const COMMENT_OR_LITERAL =
  /\/\/.*|\/\*[^]*?\*\/|\bb?r(#*)"[^]*?"\1|"(?:\\[^]|[^"\\])*"|'(?:\\.[^']*|[^'\\])'/g;
const USE = /\buse\s+([^;]+);/g;
const ITEM = /\b(?:fn|struct|enum|union|trait|type|const(?!\s+fn)|static|macro_rules!)\s+(\w+)/g;
/** A path or a lone name, but not a method, a field or a function's own name. */
const PATH = /(?<!\w|::|[^.]\.|\bfn\s)[A-Za-z_]\w*(?:::\w+)*(?!\w|:[^:])/g;

/**
 * @param {string} tree Such as `a::{self, b as c}`.
 * @returns {Module["uses"]}
 */
function leaves(tree) {
  const flat = tree.replace(/([\w:]*)\{([^{}]*)\}/, (_, prefix, /** @type {string} */ list) =>
    (list.match(/[^,\s][^,]*/g) ?? []).map((leaf) => prefix + leaf).join(","),
  );
  if (flat !== tree) return leaves(flat);
  return tree.split(",").map((leaf) => {
    const [whole = "", alias] = leaf.trim().split(/\s+as\s+/);
    const path = whole.replace(/::self$/, "").split("::");
    return { name: alias ?? path.at(-1) ?? "", path };
  });
}

/**
 * The index after the brace that closes the one before `start`.
 * @param {string} code
 * @param {number} start
 */
function blockEnd(code, start) {
  let end = start;
  for (let depth = 1; depth > 0 && end < code.length; end++)
    depth += Number(code[end] === "{") - Number(code[end] === "}");
  return end;
}

/**
 * Reads a module and its descendants, and takes their files out of `unread`.
 * @param {Map<string, string>} unread
 * @param {Pick<Module, "id" | "file" | "parent">} where
 * @param {string} folder Where its children's files are.
 * @param {string} [code] The body of an inline module.
 * @returns {Module}
 */
function readModule(unread, where, folder, code) {
  if (code === undefined) {
    code = (unread.get(where.file) ?? "").replace(COMMENT_OR_LITERAL, " ");
    unread.delete(where.file);
  }
  /** @type {Module} */
  const module = { ...where, children: new Map(), uses: [], items: new Set(), code: "" };
  for (let found; (found = /\bmod\s+(\w+)\s*([;{])/.exec(code));) {
    const [declaration, name = "", opening] = found;
    const start = found.index + declaration.length;
    /** @type {number} */
    const end = opening === "{" ? blockEnd(code, start) : start;
    const body = opening === "{" ? code.slice(start, end - 1) : undefined;
    const inner = posix.join(folder, name);
    const ownFile = unread.has(`${inner}.rs`) ? `${inner}.rs` : `${inner}/mod.rs`;
    const child = {
      id: [...where.id, name],
      file: body === undefined ? ownFile : where.file,
      parent: module,
    };
    module.children.set(name, readModule(unread, child, inner, body));
    code = code.slice(0, found.index) + code.slice(end);
  }
  module.uses = [...code.matchAll(USE)].flatMap(([, tree = ""]) => leaves(tree));
  module.code = code.replace(USE, "");
  module.items = new Set([...module.code.matchAll(ITEM)].map(([, name = ""]) => name));
  return module;
}

/**
 * The modules that define what `path` names. There are several if `cfg` chooses, and none for another crate's item.
 * @param {Module | undefined} module Where the path starts.
 * @param {string[]} path
 * @param {Set<object>} [followed] The `use` leaves that led here, since globs may lead back.
 * @returns {Module[]}
 */
function definers(module, [name, ...rest], followed = new Set()) {
  if (!module || name === undefined) return [];
  if (name === "self") return definers(module, rest, followed);
  if (name === "super") return definers(module.parent, rest, followed);
  if (name === "crate")
    return definers(module.parent ?? module, module.parent ? [name, ...rest] : rest, followed);
  if (rest.length > 0 && module.children.has(name))
    return definers(module.children.get(name), rest, followed);

  const fresh = module.uses.filter((use) => !followed.has(use));
  const named = fresh.filter((use) => use.name === name);
  if (named.length > 0)
    return named.flatMap((use) => definers(module, [...use.path, ...rest], new Set([...followed, use])));
  if (module.items.has(name)) return [module];
  return fresh.flatMap((use) => {
    if (use.name !== "*") return [];
    const [source, further] = [use.path.slice(0, -1), new Set([...followed, use])];
    // A glob of an enum's variants would match every name.
    return /^[A-Z]/.test(source.at(-1) ?? "") ? [] : definers(module, [...source, name, ...rest], further);
  });
}

/**
 * @param {Module} module
 * @returns {Import[]}
 */
function importsOf(module) {
  /** A module's own code is a sibling of its children. */
  const own = (/** @type {Module} */ { id }) => [...id, "(itself)"];
  const isBelow = (/** @type {Module} */ { id }) => module.id.every((part, index) => part === id[index]);
  const found = (/** @type {string[]} */ path, /** @type {Module[]} */ targets) =>
    targets.map((to) => {
      const name = path.find((part) => /^[A-Z]/.test(part)) ?? path.at(-1) ?? "";
      return { from: own(module), to: own(to), file: module.file, name };
    });

  const paths = [...new Set(module.code.match(PATH))].map((path) => path.split("::"));
  return [
    ...paths.flatMap((path) => found(path, definers(module, path))),
    // A trait is used without being named. But to re-export a descendant's item is not to use it.
    ...module.uses.flatMap(({ path }) =>
      found(
        path,
        definers(module, path).filter((to) => !isBelow(to)),
      ),
    ),
    ...[...module.children.values()].flatMap(importsOf),
  ];
}

/**
 * @param {Map<string, string>} sources The text of each file.
 * @returns {Import[]}
 */
export function rustImports(sources) {
  const unread = new Map([...sources].filter(([file]) => file.endsWith(".rs")));
  // A file that no `lib.rs` or `main.rs` declares is a crate too, such as an example.
  const roots = [...unread.keys()].filter((file) => /(^|\/)(lib|main)\.rs$/.test(file));
  return [...roots, ...unread.keys()].flatMap((file) =>
    unread.has(file)
      ? importsOf(readModule(unread, { id: [file], file, parent: undefined }, posix.dirname(file)))
      : [],
  );
}
