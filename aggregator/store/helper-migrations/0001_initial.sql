-- A helper's tables. `covey helper` has only these, and an aggregator has them too, for its embedded
-- helper. The rules of ../migrations/ hold here.

-- The keys that sign batches' terms.
CREATE TABLE helper_keys (
    key TEXT PRIMARY KEY, -- the public key, as pages pin it
    number BIGINT NOT NULL, -- rises with each key
    added TEXT NOT NULL,
    retired TEXT,
    secret TEXT -- null once it is retired
);

-- The one change that a row sees is its release, which sets `list` and `answer` and erases `secret`.
CREATE TABLE helper_batches (
    aggregator TEXT NOT NULL, -- the name under which the helper knows it
    digest TEXT NOT NULL, -- of the terms
    expiry BIGINT NOT NULL, -- in seconds since 1970
    bytes BIGINT NOT NULL, -- of the answer, which count against a quota from the start
    key TEXT NOT NULL, -- the public key that reports are sealed to
    list TEXT, -- the hash of the reports that were released
    signed TEXT NOT NULL, -- base64: the signed terms
    answer TEXT, -- base64
    secret TEXT,
    PRIMARY KEY (aggregator, digest)
);

CREATE INDEX helper_batches_by_expiry ON helper_batches (expiry);
