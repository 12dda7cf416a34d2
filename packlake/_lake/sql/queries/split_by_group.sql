-- After `packlake dedupe --by embedding`, or plain dedupe, which misses crops and mirrored copies:
-- about 10% for validation, with every group of near-duplicates on one side.
-- For the training set, put NOT before holdout. A group may change sides when a better copy joins it.
SELECT * FROM samples WHERE holdout(coalesce(duplicate_group, id), 0.1)
