-- JSON: the `[train]` that a run ended with. A run that ended under an earlier format has none.
ALTER TABLE runs ADD COLUMN training TEXT;
