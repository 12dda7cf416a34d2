"""Which edited copies of real photos dedupe finds, by hashes and by DINOv2, and the twins that each split leaves."""

import shutil

from common import arguments, print_table, real_photos
from PIL import Image, ImageDraw, ImageOps

import packlake

VALIDATION = 0.2


def cropped(photo, share):
    """Without this share of its width and of its height."""
    left, top = photo.width * share / 2, photo.height * share / 2
    return photo.crop((left, top, photo.width - left, photo.height - top))


def watermarked(photo):
    place, marked = (photo.width * 0.5, photo.height * 0.85), photo.copy()
    ImageDraw.Draw(marked, "RGBA").text(place, "stock photo", (255, 255, 255, 170), font_size=photo.width // 14)
    return marked


EDITS = {
    "mirrored": ImageOps.mirror,
    "watermarked": watermarked,
    "cropped by 5%": lambda photo: cropped(photo, 0.05),
    "cropped by 10%": lambda photo: cropped(photo, 0.1),
}


def lake_of_copies(data, work):
    """Made once, so that the vectors are computed once."""
    folder, rows = work / "edited-copies", []
    (folder / "in").mkdir(parents=True, exist_ok=True)
    for number, path in enumerate(real_photos(data, "web") + real_photos(data, "mixed")):
        rows.append({"path": shutil.copy(path, folder / f"in/{number}.jpg"), "photo": number, "edit": "none"})
        photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        photo.thumbnail((800, 800))
        for kind, (name, edit) in enumerate(EDITS.items()):
            edit(photo).save(copy := folder / f"in/{number}-{kind}.jpg", quality=90)
            rows.append({"path": copy, "photo": number, "edit": name})
    packlake.ingest(folder / "lake", [row | {"path": str(row["path"])} for row in rows], source="photos")
    return packlake.open(folder / "lake")


def found(lake):
    """For each edit, the copies in their photo's group; and the groups that hold two photos."""
    joined = lake.sql(
        "SELECT copy.edit, count_if(copy.duplicate_group = original.duplicate_group)::INT FROM samples AS copy "
        "JOIN samples AS original USING (photo) WHERE original.edit = 'none' GROUP BY 1"
    )
    mixed = lake.sql("SELECT 1 FROM samples GROUP BY duplicate_group HAVING count(DISTINCT photo) > 1")
    return [*map(dict(joined.rows()).get, EDITS), len(mixed)]


def twins(lake, column, without_nearest=False):
    """The validation pictures; those that show a photo which training has too; the training pictures."""
    validation = lake.select(f"holdout({column}, {VALIDATION})")
    if without_nearest:
        lake.nearest(to=validation, name="eval")
    train = lake.select("eval_similarity < 0.85" if without_nearest else f"NOT holdout({column}, {VALIDATION})")
    leaked = validation.to_polars()["photo"].is_in(train.to_polars()["photo"].to_list())
    return [len(validation), leaked.sum(), len(train)]


if __name__ == "__main__":
    given = arguments(__doc__)
    lake = lake_of_copies(given.data, given.work)
    lake.embed("facebook/dinov2-small")
    copies, splits = [], [["hash", *twins(lake, "hash")]]
    for name, options in {
        "hashes": {},
        "vectors, 0.9": {"by": "embedding"},
        "vectors, 0.85": {"by": "embedding", "threshold": 0.85},
    }.items():
        lake.dedupe(**options)
        copies.append([name, *found(lake)])
        splits.append([f"groups by {name}", *twins(lake, "duplicate_group")])
    splits.append(["and nearest", *twins(lake, "duplicate_group", without_nearest=True)])
    print_table(["dedupe by", *EDITS, "Groups of two photos"], copies)
    print_table(["Split on", "Validation", "With a twin in training", "Training"], splits)
