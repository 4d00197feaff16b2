"use client";

import { CoveyError, connect } from "@covey/sdk";
import { useEffect, useState } from "react";

import { parameter, trainRound } from "../src/round.js";

/** Rendered on the server first, with the package imported. */
export default function Page() {
  const [result, setResult] = useState();
  useEffect(() => void trainRound(connect, parameter("server")).then(setResult), []);
  return result ? <output>{result}</output> : <p>{new CoveyError("rendered", "").code}</p>;
}
