/** What each member of the timed cohort does, in the tab and in Node. */

/** As in linear.py. */
const INPUTS = 1000;

export function takePart(client, rounds, onProgress) {
  return client.train(
    "t",
    { x: new Float32Array(INPUTS).fill(0.1), y: Int32Array.of(0) },
    { rounds, onProgress },
  );
}
