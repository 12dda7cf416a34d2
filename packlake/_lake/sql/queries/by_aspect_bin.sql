-- Landscape pictures: those nearest to 4:3 or 16:9 among five common ratios.
SELECT *, aspect_bin(aspect, [9/16, 3/4, 1, 4/3, 16/9]) AS bin FROM samples
WHERE bin > 1
