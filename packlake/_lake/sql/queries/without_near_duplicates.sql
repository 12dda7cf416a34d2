-- After `packlake dedupe`: the best of each group. Samples that are newer than the last dedupe are kept.
SELECT * FROM samples WHERE duplicate_best IS NOT false
