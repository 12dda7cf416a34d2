-- Good pictures that are large enough for 512 pixels. Rows that have not been scored yet are kept.
SELECT * FROM samples
WHERE coalesce(aesthetic >= 5.5, true) AND least(width, height) >= 512
