-- One of each group of identical files: the one with the longest caption.
SELECT * FROM samples
QUALIFY row_number() OVER (PARTITION BY hash ORDER BY length(caption) DESC NULLS LAST, id) = 1
