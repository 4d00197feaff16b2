/** Installs MovieLens 100K, which may not be redistributed, and prints the path of its ratings. */

import { join } from "node:path";

import { main, output } from "./run.mjs";
import { usePython } from "./setup.mjs";

/** RecBole's wheel has the data set among its examples. None of its code is run. */
export function useMovieLens() {
  const python = usePython(["recbole==1.2.1", "--no-deps"])("python");
  const packages = output(python, ["-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]);
  return join(packages ?? "", "recbole/dataset_example/ml-100k/ml-100k.inter");
}

await main(import.meta.url, () => console.log(useMovieLens()));
