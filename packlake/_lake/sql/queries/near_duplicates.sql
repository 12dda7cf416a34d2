-- After `packlake dedupe`: each group of near-duplicates, its best first. This is a report, for `packlake query`.
SELECT duplicate_group, count(*) AS copies, list(id ORDER BY duplicate_best DESC, id) AS ids FROM samples
WHERE duplicate_group IS NOT NULL
GROUP BY duplicate_group HAVING copies > 1
ORDER BY copies DESC, duplicate_group
