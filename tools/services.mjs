/**
 * Real PostgreSQL, SeaweedFS (as the S3 store), nginx and PgBouncer, on loopback, for the tests.
 * `node tools/services.mjs COMMAND…` runs a command with the first two up.
 */

import { execFile, execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { connect } from "node:net";
import { join } from "node:path";
import { promisify } from "node:util";

import { account, freePort, scratchFolder, startDaemon } from "./daemons.mjs";
import { Stop, main, output, root, run } from "./run.mjs";
import { cache, putOnPath, tryApt, useConda } from "./setup.mjs";

const PACKAGES = ["postgresql=18", "seaweedfs=4.18", "nginx=1.31"];
const PROGRAMS = ["initdb", "postgres", "psql", "weed", "nginx"];
const BUCKET = "covey";
/** Root's home is closed to the account that runs them. */
const INSTALLED = account ? "/var/cache/covey" : cache;

/** Leaves the servers' programs on the PATH. */
export function ensureServices() {
  const name = PACKAGES.join("-").replaceAll("=", "");
  const missing = () => PROGRAMS.filter((program) => !output("sh", ["-c", `command -v ${program}`]));
  if (missing().length > 0 || existsSync(join(INSTALLED, name))) useConda(name, PACKAGES, INSTALLED);
  if (missing().length > 0) {
    throw new Stop(
      "The tests need micromamba, or PostgreSQL, SeaweedFS and nginx on the PATH. " +
        `These programs are missing: ${missing().join(", ")}.`,
    );
  }
}

/** conda-forge lacks it. Debian's package is only unpacked, since installing it would start a service. */
export function ensurePgBouncer() {
  const folder = join(INSTALLED, "pgbouncer");
  const works = () => output("pgbouncer", ["--version"]) !== undefined;
  putOnPath(join(folder, "usr/sbin"));
  if (!works() && output("apt-get", ["--version"])) {
    tryApt(["libc-ares2", "libevent-2.1-7"]);
    mkdirSync(folder, { recursive: true });
    const unpack = "apt-get download -qq pgbouncer && dpkg-deb -x pgbouncer_*.deb . && rm pgbouncer_*.deb";
    execFileSync("sh", ["-c", unpack], { cwd: folder, stdio: "inherit" });
  }
  if (!works()) throw new Stop("The tests need PgBouncer on the PATH. Run `sudo apt-get install pgbouncer`.");
}

/**
 * Runs a statement with psql, and gives what it selects.
 * @param {string} url
 * @param {string} statement
 * @returns {Promise<string>}
 */
export async function sql(url, statement) {
  const options = ["--no-psqlrc", "--quiet", "--tuples-only", "--no-align"];
  return (await promisify(execFile)("psql", [...options, "--command", statement, url])).stdout.trim();
}

/**
 * `url` is a superuser's. Between `shutDown` and `start` the data stays.
 * @param {string[]} [settings] Such as "max_connections=10".
 * @param {{ replicaOf?: string }} [options] With a server's URL, it streams that server's changes until it is promoted.
 * @returns {Promise<{
 *   url: string,
 *   shutDown: () => Promise<unknown>,
 *   start: () => Promise<unknown>,
 *   stop: () => Promise<unknown>,
 * }>}
 */
export async function startPostgres(settings = [], { replicaOf } = {}) {
  ensureServices();
  const { path: folder, remove } = scratchFolder("postgres");
  const [port, password] = [await freePort(), replicaOf ? new URL(replicaOf).password : randomUUID()];
  const url = `postgres://covey:${password}@127.0.0.1:${port}/postgres`;
  /** @type {(program: string, args: string[]) => Promise<unknown>} */
  const setUp = (program, args) =>
    promisify(execFile)(program, [...args, "--pgdata=data", "--no-sync"], { ...account, cwd: folder });
  if (replicaOf) {
    await setUp("pg_basebackup", [`--dbname=${replicaOf}`, "--write-recovery-conf", "--checkpoint=fast"]);
  } else {
    writeFileSync(join(folder, "password"), password);
    const flags = "--username=covey --pwfile=password --auth=scram-sha-256 --encoding=UTF8 --no-locale";
    await setUp("initdb", flags.split(" "));
  }

  // The tests end processes, never the machine, so nothing needs to reach the disk.
  const all = [`port=${port}`, "listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off"];
  all.push("dynamic_shared_memory_type=mmap", "max_connections=300", ...settings);
  const start = () =>
    startDaemon("postgres", ["-D", "data", ...all.flatMap((setting) => ["-c", setting])], {
      folder,
      signal: "SIGQUIT",
      ready: () => sql(url, "SELECT 1").then(Boolean, () => false),
    });
  let daemon = await start();
  return {
    url,
    shutDown: () => daemon.stop("SIGINT"),
    start: async () => (daemon = await start()),
    stop: () => daemon.stop().then(remove),
  };
}

/**
 * PgBouncer with its default settings, before one database. `url` leads through it.
 * @param {string} database Its URL.
 * @param {"session" | "transaction"} mode
 * @returns {Promise<{ url: string, stop: () => Promise<unknown> }>}
 */
export async function startPgBouncer(database, mode) {
  ensurePgBouncer();
  const { path: folder, remove } = scratchFolder("pgbouncer");
  const [url, port] = [new URL(database), String(await freePort())];
  const settings = [
    ...["[databases]", `* = host=127.0.0.1 port=${url.port}`, "[pgbouncer]", `pool_mode = ${mode}`],
    ...["listen_addr = 127.0.0.1", `listen_port = ${port}`, "unix_socket_dir ="],
    ...["auth_type = scram-sha-256", "auth_file = users"],
    // Otherwise a quiet client would get the same session each time, and hide what depends on that.
    "server_round_robin = 1",
  ];
  writeFileSync(join(folder, "pgbouncer.ini"), `${settings.join("\n")}\n`);
  writeFileSync(join(folder, "users"), `"${url.username}" "${url.password}"\n`);
  url.port = port;
  const daemon = await startDaemon("pgbouncer", ["pgbouncer.ini"], {
    folder,
    signal: "SIGKILL",
    ready: () => sql(url.href, "SELECT 1").then(Boolean, () => false),
  });
  return { url: url.href, stop: () => daemon.stop().then(remove) };
}

/**
 * `url` names an empty bucket, and `env` holds the variables with which an S3 client reaches it.
 * @returns {Promise<{ url: string, env: Record<string, string>, stop: () => Promise<unknown> }>}
 */
export async function startS3() {
  ensureServices();
  const ports = { master: 0, volume: 0, filer: 0, s3: 0 };
  const [flags, sockets] = /** @type {[string[], string[]]} */ ([[], []]);
  for (const part of /** @type {(keyof typeof ports)[]} */ (Object.keys(ports))) {
    const [http, grpc] = [await freePort(), await freePort()];
    ports[part] = http;
    flags.push(`-${part}.port=${http}`, `-${part}.port.grpc=${grpc}`);
    // No flag moves these.
    sockets.push(`/tmp/seaweedfs-${part}-grpc-${grpc}.sock`);
  }
  const { path: folder, remove } = scratchFolder("s3", sockets);
  const [accessKey, secretKey] = ["covey", randomUUID()];
  const identity = { name: "covey", credentials: [{ accessKey, secretKey }], actions: ["Admin"] };
  writeFileSync(join(folder, "s3.json"), JSON.stringify({ identities: [identity] }));

  flags.push(
    ...["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", `-dir=${folder}`],
    ...["-master.peers=none", "-master.volumeSizeLimitMB=1024"],
    ...["-volume.max=32", "-volume.minFreeSpace=0", "-filer", "-filer.localSocket=filer.sock"],
    ...["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"],
  );
  const endpoint = `http://127.0.0.1:${ports.s3}`;
  const probe = `http://127.0.0.1:${ports.filer}/buckets/${BUCKET}/probe`;
  /** @type {(method: string, url: string, body?: string) => Promise<boolean>} */
  const works = (method, url, body) =>
    fetch(url, { method, body, signal: AbortSignal.timeout(30_000) }).then(
      async (reply) => (await reply.arrayBuffer(), reply.ok),
      () => false,
    );
  const daemon = await startDaemon("weed", ["-logtostderr", "server", ...flags], {
    folder,
    signal: "SIGKILL",
    // The first write makes the bucket. Later ones are held until SeaweedFS has run for 10 to 15 seconds.
    ready: async () =>
      (await works("GET", `${endpoint}/healthz`)) &&
      (await works("PUT", probe, "first")) &&
      (await works("PUT", probe, "second")) &&
      works("DELETE", probe),
  });
  return {
    url: `s3://${BUCKET}`,
    env: {
      AWS_ACCESS_KEY_ID: accessKey,
      AWS_SECRET_ACCESS_KEY: secretKey,
      AWS_ENDPOINT_URL: endpoint,
      AWS_REGION: "us-east-1",
      AWS_ALLOW_HTTP: "true",
    },
    stop: () => daemon.stop().then(remove),
  };
}

/**
 * Runs deploy/nginx.conf, unchanged, in front of these nodes.
 * @param {string[]} nodes Their URLs.
 * @param {{ listen?: (port: number) => string }} [options] `listen` gives the text of covey-listen.conf.
 * @returns {Promise<import("./daemons.mjs").Daemon & { url: string, port: number }>}
 */
export async function startNginx(nodes, { listen = (port) => `listen 127.0.0.1:${port};` } = {}) {
  ensureServices();
  const { path: folder, remove } = scratchFolder("nginx");
  const port = await freePort();
  const shipped = (/** @type {string} */ name) => readFileSync(join(root, "deploy", name), "utf8");
  const servers = nodes.map((url) =>
    shipped("covey-nodes.conf").replace("127.0.0.1:8470", new URL(url).host),
  );
  const buffers = ["client_body", "proxy", "fastcgi", "scgi", "uwsgi"].map(
    (kind) => `${kind}_temp_path ${kind};`,
  );
  writeFileSync(join(folder, "nginx.conf"), shipped("nginx.conf"));
  writeFileSync(join(folder, "covey-nodes.conf"), servers.join(""));
  writeFileSync(join(folder, "covey-listen.conf"), [listen(port), ...buffers].join("\n"));
  const flags = ["-p", folder, "-c", "nginx.conf", "-e", "stderr", "-g", "daemon off; pid nginx.pid;"];
  const daemon = await startDaemon("nginx", flags, {
    folder,
    signal: "SIGTERM",
    ready: () => {
      const socket = connect(port, "127.0.0.1");
      return once(socket, "connect").then(
        () => Boolean(socket.destroy()),
        () => false,
      );
    },
  });
  return { ...daemon, url: `http://127.0.0.1:${port}`, port, stop: () => daemon.stop().then(remove) };
}

/**
 * Starts PostgreSQL and the S3 store, and names them in this process's environment. Gives what stops them.
 * @returns {Promise<() => Promise<unknown>>}
 */
export async function startStorage() {
  const [postgres, s3] = await Promise.all([startPostgres(), startS3()]);
  // The user's own cloud settings must not reach a test.
  for (const name of Object.keys(process.env)) if (name.startsWith("AWS_")) delete process.env[name];
  Object.assign(process.env, s3.env, { COVEY_TEST_DATABASE_URL: postgres.url, COVEY_TEST_BLOB_URL: s3.url });
  return () => Promise.all([postgres.stop(), s3.stop()]);
}

await main(import.meta.url, async () => {
  const [command, ...args] = process.argv.slice(2);
  if (!command) throw new Stop("Usage: node tools/services.mjs COMMAND…");
  const stop = await startStorage();
  try {
    run(command, args);
  } finally {
    await stop();
  }
});
