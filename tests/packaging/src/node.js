import { connect } from "@covey/sdk";

import { trainRound } from "./round.js";

console.log(await trainRound(connect, process.argv[2]));
