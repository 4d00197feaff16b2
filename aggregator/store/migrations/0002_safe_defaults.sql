-- The rules at the top of 0001_initial.sql hold here too.

CREATE INDEX evaluations_by_version ON evaluations (task, version, began);

-- A run's versions are those from its first to the next run's.
CREATE TABLE runs (
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    run BIGINT NOT NULL,
    first_version BIGINT NOT NULL,
    data_schema TEXT, -- JSON: its `data.schema`. A server reads those of format 1 from their blobs.
    published BIGINT, -- one of its versions. The runs of a schema have at most one between them.
    training TEXT, -- JSON: the `[train]` that it ended with. Format 1 did not keep that.
    PRIMARY KEY (task, run)
);
INSERT INTO runs (task, run, first_version, published)
    SELECT task, run, MIN(version), MAX(CASE WHEN version = published THEN version END)
    FROM versions JOIN tasks ON name = task GROUP BY task, run;
ALTER TABLE tasks DROP COLUMN published;

-- These let retention look at a task's blobs one by one, and pass over those of its history.
CREATE INDEX versions_by_weights ON versions (task, weights);
CREATE INDEX versions_by_data ON versions (task, data);
CREATE INDEX versions_by_tables ON versions (task, tables);
-- 1 only if it is some version's weights or manifest.
ALTER TABLE blobs ADD COLUMN of_version BIGINT NOT NULL DEFAULT 0;
UPDATE blobs SET of_version = 1
    WHERE EXISTS (SELECT 1 FROM versions v WHERE v.task = blobs.task AND v.weights = blobs.digest)
    OR EXISTS (SELECT 1 FROM versions v WHERE v.task = blobs.task AND v.tables = blobs.digest);
CREATE INDEX blobs_by_use ON blobs (task, of_version, digest);

ALTER TABLE nodes ADD COLUMN via BIGINT; -- a key by which a proxy leads clients to it

ALTER TABLE subjects ADD COLUMN barred BIGINT NOT NULL DEFAULT 0; -- it has dealt false shares

-- A subject has a row for each window, so that a clock which goes back finds the earlier one.
CREATE TABLE evaluators_2 (
    task TEXT NOT NULL REFERENCES tasks (name) ON DELETE CASCADE,
    name TEXT NOT NULL, -- a device's mark or a token's subject, hashed with the task's id
    version BIGINT NOT NULL, -- or window
    cohort TEXT NOT NULL, -- its last
    counted BIGINT NOT NULL,
    PRIMARY KEY (task, name, version)
);
INSERT INTO evaluators_2 SELECT task, name, version, cohort, counted FROM evaluators;
DROP TABLE evaluators;
ALTER TABLE evaluators_2 RENAME TO evaluators;
CREATE INDEX evaluators_by_version ON evaluators (task, version);

-- The size of the object; null for one of format 1.
ALTER TABLE blobs ADD COLUMN bytes BIGINT;
-- What the blob is and what a read found wrong with its object; null while it is whole.
ALTER TABLE blobs ADD COLUMN damage TEXT;
CREATE INDEX damaged_blobs ON blobs (task, damage) WHERE damage IS NOT NULL;

-- Empty objects, each written after its row. One that has no row is another database's.
CREATE TABLE stamps (
    name TEXT PRIMARY KEY, -- of the object
    number BIGINT NOT NULL, -- rises, though nodes that stamp together share one
    written BIGINT NOT NULL DEFAULT 0 -- 1 once the blob store has taken it
);
CREATE INDEX stamps_by_number ON stamps (number);

-- JSON: the results as clients get them, in a task that finds frequent strings.
ALTER TABLE windows ADD COLUMN public_results TEXT;
-- Format 1 wrote a field's `min_clients`, its last key, as 1 if the task file left it out. In what
-- is remembered of a file, 0 stands for either.
UPDATE tasks SET
    served_file = REPLACE(served_file, '"min_clients":1}', '"min_clients":0}'),
    sent_file = REPLACE(sent_file, '"min_clients":1}', '"min_clients":0}');
UPDATE tasks SET
    definition = REPLACE(definition, '"min_clients":1}', '"min_clients":null}'),
    next_definition = REPLACE(next_definition, '"min_clients":1}', '"min_clients":null}')
    WHERE definition LIKE '%"frequent"%';
