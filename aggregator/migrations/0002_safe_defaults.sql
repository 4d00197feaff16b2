-- The rules at the top of 0001_initial.sql hold here too.

CREATE INDEX evaluations_by_version ON evaluations (task, version, began);
