"""Reading sd-scripts' dataset file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from packlake._convert import sources
from packlake._convert.config import ConfigTable
from packlake._convert.recipe_part import RecipePart, SampleFacts, size_text
from packlake._convert.sd_buckets import SdBucketing, fit_buckets
from packlake._convert.sources import IMAGES, TrainerSource
from packlake._errors import PacklakeError, counted
from packlake._lake.sql.quoting import literal
from packlake._lake.store.pack_file import MAX_BLOB_BYTES
from packlake._load.recipes.toml import read_text
from packlake._plan.buckets import MAX_SIDE

_TRANSFORM = "Write it as a transform, and pass that to Dataset.from_config."
_TRAINER = "It is a setting of the training loop, not of the data."
ADVICE = {
    **dict.fromkeys(("color_aug", "face_crop_aug_range", "token_warmup_step"), _TRANSFORM),
    **dict.fromkeys(("network_multiplier", "custom_attributes", "train_inpainting"), _TRAINER),
    "prior_loss_weight": 'Weigh the loss by batch["is_reg"].',
    "token_warmup_min": "It goes with token_warmup_step.",
    "caption_dropout_every_n_epochs": "Captions are dropped by chance only, never for a whole epoch.",
    "alpha_mask": 'Add to the recipe\'s columns: alpha_mask = {name = "media", mode = "A"}.',
    "resize_interpolation": "The resize is always antialiased bicubic.",
    "cache_info": "The lake holds sizes and captions already.",
    "validation_seed": "holdout() goes by the id alone.",
    "debug_dataset": "See packlake preview.",
}
_MOST_PINNED_SIZES = 100


@dataclass(kw_only=True)
class _SdScriptsPart(RecipePart):
    """A subset of sd-scripts. Without `bucketing`, all its pictures get one size."""

    bucketing: SdBucketing | None

    def fitted(self, rows: list[SampleFacts]) -> list[RecipePart]:
        """Return a part with the nearest buckets, and one for each bucket that those would miss."""
        texts = (text for row in rows for text in row["captions"] or ())
        if self.options["captions"].get("wildcards") and (odd := sum(map(_has_odd_braces, texts))):
            self.differences.append(f"In {counted(odd, 'caption')}, {{{{a}}}} and {{a}} without a bar stay as written.")
        if self.bucketing is None:
            return [self]
        buckets, wrong = fit_buckets(self.bucketing, {(row["width"], row["height"]) for row in rows})
        if len(wrong) > _MOST_PINNED_SIZES:
            others = [row for row in rows if (row["width"], row["height"]) in wrong]
            self.differences.append(
                f"The bucket differs for {len(others):,} of {counted(len(rows), 'image')}, such as {others[0]['id']}, "
                f"which sd-scripts puts in {size_text(wrong[others[0]['width'], others[0]['height']])}."
            )
            wrong = {}
        # A picture that packlake's rules would put elsewhere gets a part with its bucket as the one size.
        pinned = [
            replace(
                self,
                options={"size": size_text(bucket)} | self.options,
                conditions=[*self.conditions, _size_condition("IN", [size for size in wrong if wrong[size] == bucket])],
            )
            for bucket in sorted(set(wrong.values()))
        ]
        conditions = [*self.conditions, _size_condition("NOT IN", list(wrong))] if wrong else self.conditions
        rest = replace(self, options={"buckets": buckets} | self.options, conditions=conditions)
        return [rest, *pinned] if any((row["width"], row["height"]) not in wrong for row in rows) else [*pinned]


def _size_condition(operator: str, sizes: list[tuple[int, int]]) -> str:
    return f"width || 'x' || height {operator} ({', '.join(literal(size_text(size)) for size in sorted(sizes))})"


def _has_odd_braces(text: str) -> bool:
    return bool(re.search(r"\{\{|\{[^{}|]+\}", text))


def read_parts(datasets: list[ConfigTable]) -> Iterator[RecipePart]:
    """Yield a part for each subset of each dataset."""
    for number, dataset in enumerate(datasets):
        dataset.ask("subsets")
        seen = set()
        for table in dataset.tables[0].tables("subsets"):
            part = _read_part(dataset.below(table), number)
            if part.repeat and part.source.origin in seen:
                part.repeat = 0
                part.differences.append("It repeats an earlier subset, and sd-scripts ignores it too.")
            if part.repeat:
                seen.add(part.source.origin)
            yield part


def _read_part(config: ConfigTable, number: int) -> RecipePart:
    if (size := config.size("resolution")) is None:
        raise config.error("resolution", "Add the resolution that the trainer gets on its command line.")
    bucketing = _bucketing(config, size)
    options: dict[str, Any] = {} if bucketing else {"size": size_text(size)}
    options["batch_size"] = config.whole("batch_size", 1)
    if config.flag("random_crop"):
        options["crop"] = "random"
    if config.flag("flip_aug"):
        options["flip"] = True
    differences: list[str] = []
    part = _SdScriptsPart(
        place=config.place,
        dataset=number,
        source=_list_metadata(config) if config.has("metadata_file") else _list_folder(config, differences),
        options=options,
        repeat=config.whole("num_repeats", 1, least=0),
        is_reg=config.flag("is_reg"),
        differences=differences,
        bucketing=bucketing,
    )
    _carry_captions(config, part)
    if least := config.size("skip_image_resolution"):
        part.conditions.append(f"width * height > {least[0]} * {least[1]}")
    if (share := config.number("validation_split")) and not part.is_reg:
        part.conditions.append(f"NOT holdout(id, {share})")
        differences.append(f"holdout(id, {share}) sets about as many images aside for validation, but other ones.")
    return part


def _bucketing(config: ConfigTable, size: tuple[int, int]) -> SdBucketing | None:
    """Return a subset's rule for buckets, or None if they are not enabled."""
    step = config.whole("bucket_reso_steps", 64)
    least, most = config.whole("min_bucket_reso", 256), config.whole("max_bucket_reso", 1024)
    upscale = not config.flag("bucket_no_upscale")
    if not config.flag("enable_bucket"):
        return None
    if step > min(size):
        raise config.error("bucket_reso_steps", f"This is {step}, which is more than the resolution {size_text(size)}.")
    least, most = max(step, least // step * step), -(-most // step) * step
    for key, side, fits in (("min", least, least <= min(size)), ("max", most, max(size) <= most <= MAX_SIDE)):
        if upscale and not fits:
            raise config.error(
                f"{key}_bucket_reso",
                f"{side} does not go with the resolution {size_text(size)}. Write the value that the trainer gets.",
            )
    return SdBucketing(size, step, least, most, upscale)


def _list_folder(config: ConfigTable, differences: list[str]) -> TrainerSource:
    """List the pictures of a subset's `image_dir`, with their captions and conditioning images."""
    if not config.has("image_dir"):
        raise config.error("", "A subset needs image_dir or metadata_file.")
    source = TrainerSource(config.path("image_dir", folder=True))
    files, extension = sources.files_in(source.origin, IMAGES), config.text("caption_extension", ".caption")
    if extension and not extension.startswith("."):  # sd-scripts adds the dot; musubi-tuner does not
        extension = f".{extension}"
    endings = {file.suffix for file in sources.files_in(source.origin)}
    if not config.has("caption_extension") and ".txt" in endings and ".caption" not in endings:
        extension = ".txt"
        differences.append("The .txt files are read, as with --caption_extension .txt on sd-scripts' command line.")
    controls = None
    if config.has("conditioning_data_dir"):
        controls = {
            file.stem: [file] for file in sources.files_in(config.path("conditioning_data_dir", folder=True), IMAGES)
        }
    fallback, by_line = config.text("class_tokens"), config.flag("enable_wildcard")
    for file in files:
        try:
            caption = sources.caption_of(file, extension, config.paths.encoding)
        except PacklakeError:
            source.skip(file.name, f"the {extension} file cannot be read")
            continue
        if controls is not None and file.stem not in controls:
            source.skip(file.name, "there is no conditioning image of that name")
        else:
            lines = _lines(fallback if caption is None else caption)
            fields = {"captions": lines} if by_line else {"caption": lines[0]}
            source.add(file.name, file, controls[file.stem] if controls else [], fields)
    return source.finished()


def _list_metadata(config: ConfigTable) -> TrainerSource:
    """List the pictures that a subset's `metadata_file` names, with their captions and caption tags."""
    config.ask("caption_extension", "class_tokens")
    source = TrainerSource(config.path("metadata_file", folder=False))
    starts = [config.path("image_dir", folder=True)] if config.has("image_dir") else config.paths.near(source.origin)
    separator, by_line = config.text("caption_separator", ","), config.flag("enable_wildcard")
    if source.origin.suffix.lower() == ".jsonl":
        entries = {
            sources.text_field(row, "image_path", where): row
            for where, row in sources.json_lines(source.origin, config.paths.encoding)
        }
    else:
        entries = sources.parse_json_object(
            read_text(source.origin, MAX_BLOB_BYTES, config.paths.encoding), str(source.origin)
        )
    for name, entry in entries.items():
        where = f'{source.origin}, "{name}"'
        if not isinstance(entry, dict):
            raise PacklakeError(f'{where} is not a JSON object, such as {{"caption": "a cat"}}.')
        lines, tags = (
            _lines(sources.text_field(entry, "caption", where, "")),
            sources.text_field(entry, "tags", where, ""),
        )
        if by_line:
            tags = tags.replace("\n", separator)
            fields: dict[str, Any] = {"captions": [separator.join(filter(None, (line, tags))) for line in lines]}
        else:  # the tags follow the last line, and only the first is used
            fields = {"caption": _lines(separator.join(filter(None, ("\n".join(lines), tags))))[0]}
        source.add(name.lstrip("/"), config.paths.find(name, starts), [], fields)
    return source


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()] or [""]


def _carry_captions(config: ConfigTable, part: RecipePart) -> None:
    """Carry over how captions are drawn, as the part's options, and how they are rewritten, as its SQL."""
    by_line, separator = config.flag("enable_wildcard"), config.text("caption_separator", ",")
    shuffle, tag_dropout = config.flag("shuffle_caption"), config.number("caption_tag_dropout_rate")
    keep = {
        "keep_tags": config.whole("keep_tokens", 0, least=0),
        "keep_separator": config.text("keep_tokens_separator"),
    }
    captions: dict[str, Any] = {"weights": "captions" if by_line else "caption", "wildcards": by_line}
    captions |= {"dropout": config.number("caption_dropout_rate"), "shuffle_tags": shuffle, "tag_dropout": tag_dropout}
    prefix, suffix, secondary = (
        config.text(name) for name in ("caption_prefix", "caption_suffix", "secondary_separator")
    )
    if shuffle or tag_dropout:
        captions |= keep
        if separator != ",":
            captions["tag_separator"] = separator
            part.differences.append(f"Tags are joined by {separator!r} again. sd-scripts joins them by commas.")
        if secondary:
            part.differences.append(f"Tags joined by {secondary!r} are shuffled and dropped one by one, not together.")
    part.options["captions"] = {name: value for name, value in captions.items() if value}
    text = plain = "line" if by_line else "caption"
    if prefix or suffix:
        pieces = [prefix and literal(f"{prefix} "), text, suffix and literal(f" {suffix}")]
        text = f"concat({', '.join(filter(None, pieces))})"
    if secondary:
        text = f"replace({text}, {literal(secondary)}, {literal(separator)})"
    if text != plain:
        changed = f"[{text} FOR line IN coalesce(captions, [''])] AS captions" if by_line else f"{text} AS caption"
        part.projection = f"* REPLACE ({changed})"


def balance_regularisation(counted_parts: list[tuple[RecipePart, int]]) -> None:
    """Set the repeats so that an epoch has as many regularisation images as training images.

    `counted_parts` has the parts of one dataset, each with the number of its images.
    """
    regular = [(part, images) for part, images in counted_parts if part.is_reg]
    wanted = sum(part.repeat * images for part, images in counted_parts if not part.is_reg)
    offered, pool = sum(part.repeat * images for part, images in regular), sum(images for _, images in regular)
    for part, _ in regular:
        part.repeat = part.repeat + (wanted - offered) / pool if wanted >= offered else part.repeat * wanted / offered
        if not part.repeat:
            part.differences.append("It is left out, as by sd-scripts: its dataset has no training images.")
        elif part.repeat % 1:
            part.differences.append(
                "An epoch has about as many regularisation images as training images, and they take turns. "
                "sd-scripts favours the first ones in every epoch."
            )
