/** Formats the benchmarks' figures. */

export const figure = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export const verdict = (target, met) => `${target}: ${met ? "met" : "MISSED"}`;

export function printTable(rows) {
  const widths = rows[0].map((_, column) => Math.max(...rows.map((row) => row[column].length)));
  for (const row of rows) {
    const cells = row.map((cell, column) => cell.padEnd(widths[column]));
    console.log(cells.join("   ").trimEnd());
  }
}

/** A table of costs. A row may have a target: `atMost` so many times its peer's, or `timesLess`. */
export function costTable(rows) {
  const cells = ({ work, ours, peer, theirs, unit = "s", atMost, timesLess }) => [
    work,
    `${figure(ours)} ${unit}`,
    peer,
    `${figure(theirs)} ${unit}`,
    atMost || ours >= theirs ? `${figure(ours / theirs)}×` : `${figure(theirs / ours)}× less`,
    (atMost && verdict(`at most ${atMost}×`, ours <= atMost * theirs)) ??
      (timesLess && verdict(`${timesLess}× less`, ours * timesLess <= theirs)) ??
      "",
  ];
  return [["Work", "Covey", "Beside", "Its figure", "Ratio", "Target"], ...rows.map(cells)];
}
