/**
 * Each MovieLens user is a client that trains on their own ratings, and keeps their own vector.
 * Usage: node main.mjs RATINGS [USERS] [PASSES] [SERVER]
 */

import { readFileSync } from "node:fs";

import { connect } from "@covey/sdk";

const [path = "u.data", count = "943", passes = "8", server = "http://127.0.0.1:8470"] =
  process.argv.slice(2);
const TASK = "movielens";
/** The task's `round.clients`. */
const ROUND = 20;

/** @typedef {{ item: number, rating: number }} Rating */

/** @type {Map<number, Rating[]>} */
const byUser = new Map();
for (const line of readFileSync(path, "utf8").split("\n")) {
  const [user = NaN, item = 0, rating = 0] = line.split("\t").map(parseFloat);
  if (!(user <= Number(count))) continue;
  if (!byUser.has(user)) byUser.set(user, []);
  byUser.get(user)?.push({ item, rating });
}

/** @param {Rating[]} ratings */
const inputs = (ratings) => ({
  item: BigInt64Array.from(ratings, ({ item }) => BigInt(item)),
  rating: Float32Array.from(ratings, ({ rating }) => rating),
});

const users = await Promise.all(
  [...byUser.values()].map(async (ratings) => ({
    client: await connect(server, { policy: { allowTables: true } }),
    train: inputs(ratings.filter((_, index) => index % 5 !== 4)),
    test: inputs(ratings.filter((_, index) => index % 5 === 4)),
  })),
);

/** Each user predicts with their own vector, which `client.model` puts into the model. */
async function report() {
  let [squares, ratings] = [0, 0];
  for (const { client, test } of users) {
    const model = await client.model(TASK);
    // Only the loss reads `rating`.
    const scores = await model.predict({ item: test.item, rating: new Float32Array(test.item.length) });
    model.dispose();
    scores.forEach(
      (score, row) => (squares += (Math.min(5, Math.max(1, score)) - Number(test.rating[row])) ** 2),
    );
    ratings += scores.length;
  }
  return `Held-out RMSE ${Math.sqrt(squares / ratings).toFixed(4)} on ${ratings} ratings`;
}

console.log(`${await report()}, untrained`);
for (let pass = 1; pass <= Number(passes); pass++) {
  const order = users.map((user) => ({ user, place: Math.random() })).sort((a, b) => a.place - b.place);
  // The few who would not fill a round sit this pass out.
  while (order.length >= ROUND)
    await Promise.all(order.splice(0, ROUND).map(({ user }) => user.client.train(TASK, { x: user.train })));
}
console.log(`${await report()}, after ${passes} passes`);
for (const { client } of users) client.close();
