-- After `packlake measure`: what is neither blurred, blank, nearly black nor nearly white.
SELECT * FROM samples
WHERE sharpness >= 8 AND brightness BETWEEN 0.1 AND 0.9 AND phash IS NOT NULL
