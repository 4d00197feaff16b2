/** The films of `vega-datasets` that have every column. Run alone, it prints them for reference.py. */

import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";

const file = new URL("../../node_modules/vega-datasets/data/movies.json", import.meta.url);
/** @type {Record<string, number | null>[]} */
const movies = JSON.parse(readFileSync(file, "utf8"));

const films = movies
  .map((movie) => ({
    budget: movie["Production Budget"],
    votes: movie["IMDB Votes"],
    audience: movie["IMDB Rating"],
    critics: movie["Rotten Tomatoes Rating"],
    gross: movie["Worldwide Gross"],
  }))
  .filter((film) => !Object.values(film).includes(null))
  .map(({ gross, ...film }) => ({ ...film, hit: Number(gross) > 2 * Number(film.budget) }));

export const training = films.filter((_, row) => row % 3 !== 0);
export const heldOut = films.filter((_, row) => row % 3 === 0);

if (process.argv[1] === fileURLToPath(import.meta.url)) console.log(JSON.stringify({ training, heldOut }));
