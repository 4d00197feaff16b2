/** For a test file that has tests of both tiers. A file that is run by itself runs them all. */

import { test as nodeTest } from "node:test";

// The quick tier never opens such a file, so the full one may leave nothing of it out.
const tier = process.argv[1].endsWith(".full.test.mjs") ? undefined : process.env.COVEY_TEST_TIER;

/** A test of the quick tier, which has run by the time that the full tier opens the file. */
export const test = tier === "full" ? () => {} : nodeTest;

export const fullTest = (name, body) =>
  nodeTest(name, { skip: tier === "quick" && "left to `npm run test:full`" }, body);
