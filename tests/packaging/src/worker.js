import { connect } from "@covey/sdk";

import { trainRound } from "./round.js";

onmessage = async ({ data: server }) => postMessage(await trainRound(connect, server));
