-- The rules at the top of 0001_initial.sql hold here too.

-- The reports that are summed together, in a task that has a helper. A batch that trains leaves its
-- sum in a row of `cohorts` with the same id, and `subjects` and `evaluators` name it by that id.
CREATE TABLE batches (
    id TEXT PRIMARY KEY,
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    kind TEXT NOT NULL, -- as of a cohort
    version BIGINT NOT NULL, -- or window
    state TEXT NOT NULL, -- open, closed, fixed, summed if it trains, and committed; or failed
    spec TEXT, -- JSON, until it is committed, or its helper has heard that it failed
    promise TEXT NOT NULL, -- as in `ledger`
    max_reports BIGINT NOT NULL,
    bits BIGINT NOT NULL, -- these three are the layout of its vectors
    lanes BIGINT NOT NULL,
    totals BIGINT NOT NULL,
    expiry BIGINT NOT NULL, -- in Unix seconds
    number BIGINT NOT NULL, -- orders a task's batches that have a spec
    first_report TEXT, -- when it was stored
    last_serial BIGINT NOT NULL DEFAULT 0,
    verified_serial BIGINT NOT NULL DEFAULT 0, -- every report up to this one is verified
    reports BIGINT NOT NULL DEFAULT 0, -- its rows in `reports`; 0 only once they have all gone
    unverified BIGINT NOT NULL DEFAULT 0,
    rejected BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX batches_by_task ON batches (task);
CREATE INDEX unfinished_batches ON batches (task) WHERE spec IS NOT NULL;
CREATE INDEX batches_with_reports ON batches (task) WHERE reports > 0;

-- An object with the masked vectors of the reports that were stored together.
CREATE TABLE packs (
    batch TEXT NOT NULL REFERENCES batches (id) ON DELETE CASCADE,
    first_serial BIGINT NOT NULL,
    last_serial BIGINT NOT NULL,
    object TEXT NOT NULL,
    digest TEXT NOT NULL,
    PRIMARY KEY (batch, last_serial)
);

-- A row lasts until its report is rejected, or its batch has ended.
CREATE TABLE reports (
    batch TEXT NOT NULL REFERENCES batches (id) ON DELETE CASCADE,
    serial BIGINT NOT NULL, -- rises within the batch
    nonce TEXT NOT NULL,
    part TEXT NOT NULL, -- what the helper gets of it, with the sealed seed of its mask
    digest TEXT NOT NULL, -- of the batch's id, the part and the masked vector
    object TEXT NOT NULL, -- of its pack
    start BIGINT NOT NULL, -- where its vector begins in that
    subject TEXT, -- as in `subjects`, if the report cost it a participation
    device TEXT, -- as in `evaluators`, if it came with a dedup tag
    PRIMARY KEY (batch, serial)
);
-- The batch comes last and no upload's query names it, so that PostgreSQL, which takes a new batch
-- for a small one, cannot choose to read the whole batch instead.
CREATE UNIQUE INDEX reports_by_nonce ON reports (nonce, batch);
CREATE UNIQUE INDEX reports_by_subject ON reports (subject, batch) WHERE subject IS NOT NULL;
CREATE UNIQUE INDEX reports_by_device ON reports (device, batch) WHERE device IS NOT NULL;

-- All that is left of a committed report, for a client that never heard that it was stored.
CREATE TABLE receipts (
    batch TEXT NOT NULL REFERENCES batches (id) ON DELETE CASCADE,
    receipt TEXT NOT NULL, -- the first half of the report's digest
    PRIMARY KEY (batch, receipt)
);
