/** Five users train a ranker on their own clicks. It prints how well the model orders new offers. */

import { connect } from "@covey/sdk";

const SERVER = process.argv[2] ?? "http://127.0.0.1:8470";
const TASK = "ranker";
const APPEAL = { bagel: -2, curry: 1, noodles: 0.5, pizza: 2, salad: -1, soup: -1.5, sushi: 1.5, tacos: 0 };

/**
 * Made-up offers. People click on what is appealing, cheap and near.
 * @param {number} each How many of each item.
 */
function offers(each) {
  return Object.entries(APPEAL).flatMap(([item, appeal]) =>
    Array.from({ length: each }, () => {
      const [price, distance] = [5 + Math.random() * 30, Math.random() * 8];
      const logit = appeal - (price - 20) / 6 - (distance - 4) / 2;
      return { item, price, distance, clicked: Math.random() < 1 / (1 + Math.exp(-logit)) };
    }),
  );
}

/**
 * Of all pairs of a clicked offer and an ignored one, the share that the model puts in that order.
 * @param {import("@covey/sdk").Client} client
 * @param {ReturnType<typeof offers>} rows
 */
async function report(client, rows) {
  const model = await client.model(TASK);
  const scores = [...(await model.predict({ rows }))];
  const clicked = scores.filter((_, row) => rows[row]?.clicked);
  const ignored = scores.filter((_, row) => !rows[row]?.clicked);
  const right = clicked.reduce((sum, high) => sum + ignored.filter((low) => low < high).length, 0);
  const percent = Math.round((100 * right) / (clicked.length * ignored.length));
  console.log(`Version ${model.version} puts ${percent}% of pairs in the right order.`);
  model.dispose();
}

const shop = await connect(SERVER);
const unseen = offers(100);
await report(shop, unseen);
await Promise.all(
  Array.from({ length: 5 }, async () => {
    const user = await connect(SERVER);
    await user.train(TASK, { rows: offers(25) }, { rounds: 15 });
    user.close();
  }),
);
await report(shop, unseen);
shop.close();
