/** Writes four hospitals' made-up records into a folder, each saved in its own way. */

import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";

const WARD_RISKS = { cardiology: 0.5, oncology: 1, surgery: -1.5 };

/**
 * Older patients and longer stays come back more often.
 * @param {number} youngest
 * @returns {string[][]}
 */
function records(youngest) {
  const rows = Object.entries(WARD_RISKS).flatMap(([ward, wardRisk]) =>
    Array.from({ length: 100 }, () => {
      const [age, days] = [youngest + Math.floor(Math.random() * 40), 1 + Math.random() * 12];
      const risk = (age - 55) / 10 + (days - 7) / 2 + wardRisk;
      const readmitted = Math.random() < 1 / (1 + Math.exp(-risk));
      return [Math.random() < 0.03 ? "NA" : `${age}`, days.toFixed(1), ward, readmitted ? "yes" : "no"];
    }),
  );
  return [["age", "days in hospital", "ward", "readmitted"], ...rows];
}

/**
 * @param {string[][]} rows
 * @param {string} delimiter
 */
function csv(rows, delimiter) {
  return rows.map((row) => row.join(delimiter)).join("\r\n");
}

const files = {
  "north.csv": csv(records(20), ","),
  "east.csv": `\ufeff${csv(records(30), ";").replaceAll(".", ",")}`,
  "south.csv": `Discharges this year\r\n\r\n${csv(records(40), ",").toUpperCase()}`,
  "west.csv": csv(
    records(50).map((row) => row.reverse()),
    "\t",
  ),
};

const folder = process.argv[2] ?? ".";
mkdirSync(folder, { recursive: true });
for (const [name, text] of Object.entries(files)) writeFileSync(join(folder, name), text);
console.log(`Wrote ${Object.keys(files).join(", ")} in ${folder}`);
