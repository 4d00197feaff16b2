/** Links each part of the wasm module to its core, when it is first needed. `tools/bindgen` cuts the parts. */

import { CoveyError, describe } from "./error.js";
import PARTS from "./wasm/parts.json" with { type: "json" };

type Compile = (file: string) => Promise<WebAssembly.Module>;

/** The core's exports, among which are the memory and the table that the parts share. */
let core: Promise<object>;
let compile: Compile;
const linked = new Map<string, Promise<unknown>>();

/** Rust hears only that a part did not load, so the reason is kept here. */
export let lastFailure: CoveyError | undefined;

function fail(cause: unknown): never {
  throw (lastFailure = new CoveyError("load", `cannot load Covey's WebAssembly module: ${describe(cause)}`));
}

export function loadCore<T extends object>(
  init: (options: { module_or_path: WebAssembly.Module }) => Promise<T>,
  compileFile: Compile,
): Promise<T> {
  compile = compileFile;
  return (core = compile("covey")
    .then((module) => init({ module_or_path: module }))
    .catch(fail));
}

/** A file is linked only once, since that also writes its data. After a failure, the next call tries again. */
function link(file: string): Promise<unknown> {
  if (linked.has(file)) return linked.get(file)!;
  const linking = Promise.all([compile(file).catch(fail), core]).then(([module, shared]) =>
    WebAssembly.instantiate(module, { __wasm_split: shared as WebAssembly.ModuleImports }).catch(fail),
  );
  linked.set(file, linking);
  linking.catch(() => linked.delete(file));
  return linking;
}

/** Never rejects. Rust awaits a part wherever it needs one, so an early call only saves time. */
export function load(part: keyof typeof PARTS): Promise<boolean> {
  return Promise.all(PARTS[part].map(link)).then(
    () => true,
    () => false,
  );
}

/** Makes the function that `#[wasm_split]` imports, which calls back through the table. */
export function loader(part: keyof typeof PARTS) {
  return async (callback: number, data: number): Promise<void> => {
    const isLoaded = await load(part);
    const table = ((await core) as { __indirect_function_table: WebAssembly.Table })
      .__indirect_function_table;
    (table.get(callback) as (data: number, isLoaded: boolean) => void)(data, isLoaded);
  };
}
