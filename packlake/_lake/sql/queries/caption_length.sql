-- Captions of 3 to 60 words, which about fits a 77-token text encoder.
SELECT * FROM samples
WHERE len(regexp_extract_all(caption, '\S+')) BETWEEN 3 AND 60
