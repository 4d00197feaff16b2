import { parameter, show, trainRound } from "../src/round.js";

const { connect } = await import(`${parameter("cdn") ?? ""}/node_modules/@covey/sdk/dist/index.js`);
show(await trainRound(connect, parameter("server")));
