-- The same text runs on SQLite and PostgreSQL, so every column is TEXT or BIGINT. Hashes and ids
-- are hex, and times are RFC 3339 in UTC. A released migration never changes: add another.

-- Values that all nodes share, such as the secret by which they know each other.
CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

-- A row is a node's lease on its tasks and cohorts. An id is never used again, so it fences.
CREATE TABLE nodes (
    id TEXT PRIMARY KEY,
    url TEXT NOT NULL,
    state TEXT NOT NULL, -- up or leaving
    beat BIGINT NOT NULL,
    lease_ms BIGINT NOT NULL, -- how long `beat` may stand still
    started TEXT NOT NULL,
    release TEXT NOT NULL
);

CREATE TABLE tasks (
    name TEXT PRIMARY KEY,
    id TEXT NOT NULL UNIQUE, -- random; names the folder of its objects
    definition TEXT NOT NULL, -- JSON, with its defaults filled in
    next_definition TEXT, -- takes its place once no cohort is open
    shape TEXT NOT NULL, -- JSON: where each tensor lies among the weights
    paused BIGINT NOT NULL DEFAULT 0,
    published BIGINT, -- a version
    test TEXT, -- the digest of its test set's blob
    served_file TEXT, -- JSON: the task file that `covey serve` last applied
    sent_file TEXT, -- JSON: any that the API has applied since
    host TEXT, -- the node that gathers its clients and commits its rounds
    epoch BIGINT NOT NULL DEFAULT 0 -- rises with each change that the host must reload for
);

-- An object's name is used once, so deleting it cannot undo a later write of the same bytes.
CREATE TABLE blobs (
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    digest TEXT NOT NULL,
    object TEXT NOT NULL,
    PRIMARY KEY (task, digest)
);

-- A task without a model has one for each run, whose graph and weights are empty.
CREATE TABLE versions (
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    version BIGINT NOT NULL, -- rises with each new model, over all runs
    run BIGINT NOT NULL,
    round BIGINT NOT NULL, -- the rounds that the run has committed
    origin TEXT NOT NULL, -- start, round, push or import
    time TEXT NOT NULL,
    graph TEXT NOT NULL, -- these seven are digests of blobs
    data TEXT NOT NULL,
    weights TEXT NOT NULL,
    quantized TEXT,
    optimizer TEXT,
    tables TEXT, -- the manifest of its embedding tables
    slots TEXT, -- the index of their optimizers' state
    scale TEXT NOT NULL, -- JSON: what is expected of the updates to this version
    record TEXT, -- JSON; null unless a round made it
    score TEXT, -- JSON, once it has been scored on the test set
    notes TEXT, -- JSON: a trainer's metrics and note
    PRIMARY KEY (task, version)
);
CREATE INDEX versions_by_round ON versions (task, run, round, version);
CREATE INDEX unscored_versions ON versions (task, run, version) WHERE score IS NULL;

-- The versions that have a blob of an embedding table's rows or slots.
CREATE TABLE shards (
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    digest TEXT NOT NULL,
    since BIGINT NOT NULL,
    until BIGINT, -- the first that no longer has it
    PRIMARY KEY (task, digest, since)
);

CREATE TABLE cohorts (
    id TEXT PRIMARY KEY,
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    kind TEXT NOT NULL, -- train; or evaluate or report: in no round, and never left as summed
    state TEXT NOT NULL, -- running, then summed, then committed; or failed
    node TEXT NOT NULL,
    clients BIGINT NOT NULL,
    sealed TEXT NOT NULL,
    charter TEXT, -- JSON, while it runs: its model and its members' public keys
    report TEXT, -- JSON, once its node has ended it
    sum TEXT, -- JSON, while it is summed: the totals, and the object with the values
    counted TEXT, -- the receipts of the clients in its sum
    version BIGINT, -- that holds its sum, once it is committed
    cause TEXT -- of its failure
);
CREATE INDEX open_cohorts ON cohorts (task) WHERE state IN ('running', 'summed');

-- What each token's subject has done in a task. Its name is hashed with the task's id.
CREATE TABLE subjects (
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    subject TEXT NOT NULL,
    seated_in TEXT NOT NULL, -- its last cohort
    counted_in TEXT, -- the last cohort whose sum held its update
    counted_at TEXT,
    uploads BIGINT NOT NULL, -- cohorts to which it uploaded, or may have
    PRIMARY KEY (task, subject)
);

-- The privacy that a task has spent. Nothing but deleting the task takes from it.
CREATE TABLE ledger (
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    promise TEXT NOT NULL, -- JSON: what a participation cost, or `null` without [privacy]
    cohorts BIGINT NOT NULL, -- sealed under it
    PRIMARY KEY (task, promise)
);

-- The sum of the cohorts that scored one version in one way.
CREATE TABLE evaluations (
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    subject TEXT NOT NULL, -- the hash of the model, the loss and the bins
    version BIGINT NOT NULL,
    began TEXT NOT NULL,
    totals TEXT NOT NULL, -- JSON
    metrics TEXT NOT NULL, -- JSON: what follows from the totals
    PRIMARY KEY (task, subject)
);

-- The sum of the cohorts that reported in one window of a task's statistics.
CREATE TABLE windows (
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    run BIGINT NOT NULL,
    number BIGINT NOT NULL,
    clients BIGINT NOT NULL,
    totals TEXT NOT NULL, -- JSON
    results TEXT NOT NULL, -- JSON: what follows from the totals
    PRIMARY KEY (task, run, number)
);

-- Who has had a seat to score a version, or to report in a window.
CREATE TABLE evaluators (
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    name TEXT NOT NULL, -- a device's mark or a token's subject, hashed with the task's id
    version BIGINT NOT NULL, -- or window; of its last cohort
    cohort TEXT NOT NULL, -- its last
    counted BIGINT NOT NULL,
    PRIMARY KEY (task, name)
);
CREATE INDEX evaluators_by_version ON evaluators (task, version);

CREATE TABLE failures (
    id TEXT PRIMARY KEY,
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    kind TEXT NOT NULL, -- as of a cohort
    time TEXT NOT NULL,
    run BIGINT NOT NULL,
    round BIGINT NOT NULL,
    cause TEXT NOT NULL,
    report TEXT -- JSON, if a cohort failed
);
CREATE INDEX failures_by_time ON failures (task, time);
