-- After `packlake measure`: videos that are no still picture, and do not flicker or shake wildly.
SELECT * FROM samples WHERE motion BETWEEN 1 AND 30
