-- The loader's bucket for a picture, as 'WIDTHxHEIGHT'. The options are those of packlake.Buckets.
CREATE MACRO bucket(width, height, size, step := NULL, max_aspect := NULL, upscale := true, rule := 'nearest') AS
    _bucket(
        width::BIGINT,
        height::BIGINT,
        to_json({'size': size, 'step': step, 'max_aspect': max_aspect, 'upscale': upscale, 'rule': rule})::VARCHAR
    );

-- The ratio of the list that is nearest to `aspect` in log space; the first of them on a tie.
CREATE MACRO aspect_bin(aspect, ratios) AS
    CASE WHEN aspect IS NOT NULL THEN
        list_min([
            {'distance': greatest(aspect / bin_ratio, bin_ratio / aspect), 'place': bin_place, 'ratio': bin_ratio}
            FOR bin_ratio, bin_place IN ratios::DOUBLE[]
        ]).ratio
    END;

-- True for about `fraction` of all ids. Users' splits depend on this formula: it must never change.
-- DuckDB's hash() may differ between versions, and MD5 cannot.
CREATE MACRO holdout(id, fraction) AS
    ('0x' || left(md5(id::VARCHAR), 13))::BIGINT / 4503599627370496 < fraction::DOUBLE;

-- A number from 0 up to 1 that looks random, and is the same for an id and a seed on every machine and in every version.
-- The salt makes it independent of holdout().
CREATE MACRO shuffle(id, seed := 0) AS
    ('0x' || left(md5('shuffle ' || seed::VARCHAR || ' ' || id::VARCHAR), 13))::BIGINT / 4503599627370496;
