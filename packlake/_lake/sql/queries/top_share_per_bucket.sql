-- The best-scored quarter of every bucket, rounded up, so that filtering does not change the mix of shapes.
SELECT * FROM samples
WHERE aesthetic IS NOT NULL
QUALIFY row_number() OVER (PARTITION BY bucket(width, height, 512) ORDER BY aesthetic DESC, id)
    <= ceil(0.25 * count(*) OVER (PARTITION BY bucket(width, height, 512)))
