import { connect } from "@covey/sdk";

import { trainRound } from "../../src/round.js";

/** A server component, which trains in Next's own process. */
export default async function Page({ searchParams }) {
  return <output>{await trainRound(connect, (await searchParams).server)}</output>;
}
