/** A client of one aggregator. */

import { Account, fromBase64Url, TOKEN_PATIENCE } from "./account.js";
import { feedExamples, feedRecords, type Feed } from "./data.js";
import { CoveyError } from "./error.js";
import { savesData } from "./eligibility.js";
import { ServiceProxy } from "./service-proxy.js";
import type { Spawn } from "./messages.js";
import { partsOf, wrapModel } from "./model.js";
import { checkName, checkOptions, checkTask, serverAddress } from "./options.js";
import type { Owner, OwnDeviceState } from "./device-state.js";
import { readStatus } from "./status.js";
import { Turn } from "./turn.js";
import type {
  Client,
  ConnectOptions,
  EvaluateOptions,
  EvaluateResult,
  ReportResult,
  TrainOptions,
  TrainResult,
} from "./types.js";

const ACTIVITIES = { train: "training", evaluate: "evaluating", report: "reporting to" };
/** How long a token may take when a cached model could stand in. */
const PATIENCE_WITH_CACHE = 2000;

function feedOf(data: unknown, open: (data: unknown) => Feed): Feed {
  if (typeof data !== "function") return open(data);
  let feed: Feed | undefined;
  return async () => (feed ??= open(await (data as () => unknown)()))();
}

export async function connectWith(
  spawn: Spawn,
  url: string | URL,
  options: ConnectOptions,
  openDeviceState?: (
    server: string,
    owner: Owner,
    stateDir: string | undefined,
  ) => Promise<OwnDeviceState | undefined>,
): Promise<Client> {
  checkOptions("connect", options);
  const { token, helper = [], backend, policy = {}, exclusive = true, tableCacheBytes } = options;
  checkOptions("policy", policy);
  const server = serverAddress(url);
  // One user's work must not go on under another's name.
  const account: Account = new Account(server, options, () =>
    proxy.stopTraining(new CoveyError("unauthorized", "the token is now of another user, so call again")),
  );
  const database = () => account.database(true);
  const proxy = new ServiceProxy(spawn, {
    token: () => account.token(),
    database: () => account.database(false),
    personalDatabase: database,
  });
  // A page gets its token while it fetches the wasm module, which Node has at hand.
  if (typeof token === "function" && !openDeviceState) account.prefetch();
  let deviceState: OwnDeviceState | undefined;
  try {
    const { base, isByToken } = account;
    deviceState = await openDeviceState?.(server, { database, base }, options.stateDir);
    await proxy.call("connect", [
      server,
      {
        backend,
        ...policy,
        helpers: fromBase64Url([helper].flat().join("")),
        database: base,
        isByToken,
        hasToken: token !== undefined,
        deviceState,
        tableCacheBytes,
      },
    ]);
  } catch (error) {
    proxy.release();
    throw error;
  }
  account.expirePrefetched();

  /** The signal of each call that takes part in a task. */
  const sessions = new Map<string, { signal: AbortSignal | undefined }>();
  let storage: Promise<unknown> = Promise.resolve();
  let closed: CoveyError | undefined;

  const resending = new AbortController();
  account
    .name(false)
    .then((name) => {
      if (closed) return;
      return Promise.all([
        // A cached model must open if the page goes offline, also in the first visit after an upgrade.
        !openDeviceState && proxy.call("preload", [name]),
        proxy.call("resend", [name], { signal: resending.signal }),
      ]);
    })
    .catch(() => undefined);

  function checkOpen(): void {
    if (closed) throw closed;
  }

  /** Learns whose storage to use. If that fails, the storage says so where it matters. */
  async function identify(limit: number): Promise<void> {
    if (account.isKnown) return;
    await proxy.call("authenticate", [limit]).catch(() => undefined);
  }

  /** Calls on the storage take effect in the order in which they were made. */
  function inOrder<T>(call: () => Promise<T>): Promise<T> {
    const result = storage.then(call);
    storage = result.catch(() => undefined);
    return result;
  }

  function onKept<T>(call: () => Promise<T>): Promise<T> {
    return inOrder(() => identify(TOKEN_PATIENCE).then(call));
  }

  async function runSession(
    task: string,
    data: unknown,
    options: TrainOptions & EvaluateOptions,
    work: keyof typeof ACTIVITIES,
  ): Promise<TrainResult> {
    checkTask(task);
    checkOptions(work, options);
    checkOpen();
    const { rounds = 1, ignoreSaveData = false, signal, onProgress, mayTrain, ...rest } = options;
    const activity = `${ACTIVITIES[work]} ${task}`;
    // Two calls would put one client into a cohort twice. One that is stopping is waited for.
    if (sessions.has(activity) && !sessions.get(activity)?.signal?.aborted)
      throw new CoveyError("busy", `this client is already ${activity}`);
    // Node has Web Locks too, but there each client is one of its own.
    const turn =
      exclusive && !deviceState
        ? new Turn(async () => `${await account.name(false)} ${work}s ${task}`)
        : undefined;
    const hooks = {
      turn,
      signal,
      onProgress,
      mayTrain,
      data: feedOf(data, work === "report" ? feedRecords : feedExamples),
    };
    if (!ignoreSaveData && savesData() && !signal?.aborted)
      return { rounds: 0, reason: "save-data", version: 0 };

    const settings = {
      ...rest,
      work,
      exclusive,
      rounds: rounds === "all" ? undefined : rounds,
      ignoreSaveData,
      takesTurns: turn !== undefined,
      hasHook: mayTrain !== undefined,
      isWatched: onProgress !== undefined,
    };
    const entry = { signal };
    sessions.set(activity, entry);
    try {
      return await proxy.call("train", [task, settings], hooks);
    } finally {
      turn?.close();
      if (sessions.get(activity) === entry) sessions.delete(activity);
    }
  }

  return {
    train: (task, data, options = {}) => runSession(task, data, options, "train"),
    async evaluate(task, data, options = {}) {
      const { rounds, reason, version } = await runSession(task, data, options, "evaluate");
      return { counted: rounds > 0, reason: reason as EvaluateResult["reason"], version };
    },
    async report(task, records, options = {}) {
      const { rounds, reason, version } = await runSession(task, records, options, "report");
      return { counted: rounds > 0, reason: reason as ReportResult["reason"], window: version };
    },
    async status(task) {
      checkTask(task);
      checkOpen();
      return readStatus(await proxy.call("status", [task]));
    },
    async model(task, options = {}) {
      checkTask(task);
      checkOptions("model", options);
      checkOpen();
      return proxy.holding(async () => {
        // In order, so that a `close` meanwhile does not free the client before the call reaches it.
        if (!account.isKnown) await inOrder(() => identify(PATIENCE_WITH_CACHE));
        return wrapModel(proxy, await proxy.call("model", [task, options.version, options.schema]));
      });
    },
    async keep(name, model) {
      checkName(name);
      checkOpen();
      // Asked for now, so that the model is kept as it is after the calls made so far.
      const parts = partsOf(model);
      parts.catch(() => undefined);
      return onKept(async () => proxy.call("keep", [name, await parts]));
    },
    async kept(name) {
      checkName(name);
      checkOpen();
      return onKept(async () => {
        const found = await proxy.call("kept", [name]);
        return found && wrapModel(proxy, found);
      });
    },
    async discard(name) {
      checkName(name);
      checkOpen();
      return onKept(() => proxy.call("discard", [name]));
    },
    forget() {
      resending.abort();
      return inOrder(() => account.forget(deviceState?.erase));
    },
    close() {
      if (closed) return;
      closed = new CoveyError("closed", "the client was closed");
      proxy.stopTraining(closed);
      // A download that is under way must not bring back what a `forget` then erases.
      void inOrder(() => proxy.call("stopCaching", []))
        .then(() => proxy.call("disconnect", []))
        // A service that has crashed has nothing left to free.
        .catch(() => undefined)
        .finally(() => proxy.release());
    },
  };
}
