-- After `packlake dedupe`: the best of each group, or the next best where that has since been deleted.
-- Samples that are newer than the last dedupe are kept.
SELECT * FROM samples
QUALIFY duplicate_group IS NULL
    OR row_number() OVER (PARTITION BY duplicate_group ORDER BY duplicate_best DESC, width * height DESC, bytes DESC, id) = 1
