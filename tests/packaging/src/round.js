/** What every app here does: one round, then a prediction from the version that it made. */

export const data = {
  x: Float32Array.from({ length: 6 * 13 }, (_, i) => Math.sin(i)),
  y: Int32Array.of(0, 1, 2, 2, 1, 0),
};

/** Gives JSON: the result, or the code and message of the failure. */
export async function trainRound(connect, server) {
  try {
    const client = await connect(server);
    const result = await client.train("t", data);
    const model = await client.model("t");
    const { length } = await model.predict(data.x);
    model.dispose();
    client.close();
    return JSON.stringify({ ...result, predictions: length });
  } catch ({ code, message }) {
    return JSON.stringify({ code, message });
  }
}

export const parameter = (name) => new URLSearchParams(location.search).get(name);

export function show(text) {
  document.body.append(Object.assign(document.createElement("output"), { textContent: text }));
}
