-- Hashes and cohort ids are hex. A released migration never changes: add another.

CREATE TABLE tasks (
    name TEXT PRIMARY KEY,
    definition TEXT NOT NULL, -- JSON, with its defaults filled in
    graph TEXT NOT NULL,
    shape TEXT NOT NULL -- JSON: where each tensor lies among the weights
);

-- The key is the compare-and-swap: of two commits to one round, the second inserts nothing.
CREATE TABLE versions (
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    version BIGINT NOT NULL,
    weights TEXT NOT NULL,
    scale TEXT NOT NULL, -- JSON: what is expected of the updates to this version
    record TEXT, -- JSON; null for the model that the task began with
    PRIMARY KEY (task, version)
);

-- Only cohorts whose sums were unmasked.
CREATE TABLE cohorts (
    id TEXT PRIMARY KEY,
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    version BIGINT NOT NULL,
    sum TEXT -- JSON, while its round is open; null once the version holds it
);
CREATE INDEX summed_cohorts ON cohorts (task) WHERE sum IS NOT NULL;

-- Lets a client that lost its last reply learn whether it counted.
CREATE TABLE receipts (
    cohort TEXT NOT NULL REFERENCES cohorts (id) ON DELETE CASCADE,
    receipt TEXT NOT NULL,
    PRIMARY KEY (cohort, receipt)
);

CREATE TABLE failures (
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    time TEXT NOT NULL,
    round BIGINT NOT NULL,
    cause TEXT NOT NULL
);
CREATE INDEX failures_by_time ON failures (task, time);
