-- About 10% of the samples. None ever changes sides as the lake grows.
SELECT * FROM samples WHERE holdout(hash, 0.1)
