-- The macros that users' SQL may call. A comment that opens with a call is that macro's entry in the reference.

-- bucket(width, height, size)
-- The bucket that `Buckets(size)` gives a picture, as 'WIDTHxHEIGHT'. It takes the same options, as in `step := 64`,
-- `max_aspect := 2`, `upscale := false` and `rule := 'musubi'`.
CREATE MACRO bucket(width, height, size, step := NULL, max_aspect := NULL, upscale := true, rule := 'nearest') AS
    _bucket(
        width::BIGINT,
        height::BIGINT,
        to_json({'size': size, 'step': step, 'max_aspect': max_aspect, 'upscale': upscale, 'rule': rule})::VARCHAR
    );

-- aspect_bin(aspect, ratios)
-- The ratio of the list that is nearest to `aspect` in log space; the first of them on a tie.
CREATE MACRO aspect_bin(aspect, ratios) AS
    CASE WHEN aspect IS NOT NULL THEN
        list_min([
            {'distance': greatest(aspect / bin_ratio, bin_ratio / aspect), 'place': bin_place, 'ratio': bin_ratio}
            FOR bin_ratio, bin_place IN ratios::DOUBLE[]
        ]).ratio
    END;

-- holdout(id, fraction)
-- True for about `fraction` of all ids, or of any other texts: those for which the first 13 hexadecimal digits of the
-- MD5, divided by 16¹³, are below `fraction`. Splits depend on this formula, so it never changes. It uses MD5 because
-- DuckDB's `hash` may differ between versions.
CREATE MACRO holdout(id, fraction) AS
    ('0x' || left(md5(id::VARCHAR), 13))::BIGINT / 4503599627370496 < fraction::DOUBLE;

-- shuffle(id, seed := 0)
-- A number from 0 up to 1 that looks random, and is the same for an id and a seed on every machine and in every
-- release. It takes the same digits of the MD5 of 'shuffle SEED ID', so it is independent of `holdout`.
CREATE MACRO shuffle(id, seed := 0) AS
    ('0x' || left(md5('shuffle ' || seed::VARCHAR || ' ' || id::VARCHAR), 13))::BIGINT / 4503599627370496;

-- The two that follow depend on the lake, so functions.py creates them.

-- mentions(id, words)
-- True if one of the sample's captions holds this text, in any letter case. It looks in every column of text whose name
-- has `caption`, `prompt` or `description` in it, or is `text`, `txt` or `tags`.

-- subset(name)
-- A table of the ids in a named subset, as in `id IN (FROM subset('train-v3'))`.
