-- All but the 10% of @split_validation. Splitting on the hash keeps copies of a file on one side.
SELECT * FROM samples WHERE NOT holdout(hash, 0.1)
