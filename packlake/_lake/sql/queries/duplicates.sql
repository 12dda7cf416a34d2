-- Groups of samples with identical bytes. This is a report, for `packlake query`.
SELECT hash, count(*) AS copies, list(id ORDER BY id) AS ids FROM samples
GROUP BY hash HAVING copies > 1
ORDER BY copies DESC, hash
