/** A strict app's use of the package. It is compiled and never run. */

import { CoveyError, connect, loadModel, type ErrorCode, type Model, type Progress } from "@covey/sdk";

type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? true : false;
declare function exactly<Expected>(): <Actual>(
  value: Actual,
  ...proof: Same<Actual, Expected> extends true ? [] : [never]
) => void;

function onProgress(progress: Progress): void {
  if (progress.phase === "waiting") exactly<number>()(progress.needed);
  // @ts-expect-error: only some phases have it
  exactly<number>()(progress.needed);
}

const data = { x: new Float32Array(4), y: new Int32Array(1) };
const client = await connect("https://fl.example.com", {
  token: () => Promise.resolve("token"),
  backend: "auto",
  policy: { minClients: 5 },
  account: "a",
});
const result = await client.train("t", data, { rounds: "all", signal: AbortSignal.abort(), onProgress });
exactly<number>()(result.rounds);
await client.train("t", () => Promise.resolve({ x: { ids: new BigInt64Array(1) }, y: [1] }));
await client.train("t", { csv: new Blob([]) }, { mayTrain: () => true, preview: 10 });
await client.train("t", { rows: [{ age: 30, island: "Dream" }] });
await client.train("t", { images: [new Blob([])], y: ["cat"] });
exactly<Model | undefined>()(await client.kept("mine"));
exactly<Model>()(await client.model("t", { version: 1 }));

const model = await loadModel(new Uint8Array(), { backend: "cpu" });
await model.fit(data, { loss: { output: "loss" }, optimizer: "adam", learningRate: 0.1 });
exactly<Float32Array>()(await model.predict(data.x));
exactly<Record<string, Float32Array>>()(await model.weights());
exactly<"webgpu" | "cpu">()(model.backend);
exactly<ErrorCode>()(new CoveyError("code", "message").code);

// Each of these would compile, and never be true, if its type were any string.
const status = await client.status("t");
const [evaluated, reported] = [await client.evaluate("t", data), await client.report("t", [])];
declare const [progress, error]: [Progress, CoveyError];
void (result.reason === "max-wait" && error.code === "invalid-data" && status.state === "paused");
// @ts-expect-error: max-wait
void (result.reason === "max_wait");
// @ts-expect-error: only a report has this reason
void (evaluated.reason === "already-reported");
// @ts-expect-error: window-closed
void (reported.reason === "windowClosed");
// @ts-expect-error: invalid-data
void (error.code === "invalid_data");
// @ts-expect-error: ended
void (status.state === "finished");
// @ts-expect-error: committed
void (progress.phase === "commited");
// @ts-expect-error: other-tab
void (progress.phase === "held" && progress.cause === "other_tab");
// @ts-expect-error: webgpu
void (model.backend === "gpu");
// @ts-expect-error: cross-entropy
await model.fit(data, { loss: "cross_entropy" });
// @ts-expect-error: a tab is "\t"
await model.fit({ csv: "", delimiter: "tab" });

// @ts-expect-error: no such back end
await connect("https://fl.example.com", { backend: "webgl" });
// @ts-expect-error: a misspelt option
await client.train("t", data, { round: 1 });
// @ts-expect-error: labels with no inputs
await client.train("t", { y: data.y });
// @ts-expect-error: arrays are flat
await client.train("t", { x: [[1, 2]], y: [0] });
// @ts-expect-error: an image's pixels, and not its address
await client.train("t", { images: ["cat.png"], y: ["cat"] });
// @ts-expect-error: no such optimizer
await model.fit(data, { optimizer: "lbfgs" });
// @ts-expect-error: the bytes, and not a path
await loadModel("model.onnx");
// @ts-expect-error: read-only
model.backend = "cpu";
// @ts-expect-error: the package's insides are not exported
await import("@covey/sdk/dist/service-proxy.js");
