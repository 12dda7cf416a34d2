"""Which files of a folder make one sample. An archive's folders follow the same rules.

A sample's files share a stem. What follows it in a name is the suffix: a label, if there is one, and the extension.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from packlake._ingest.find.field_names import CAPTION_NAMES
from packlake._ingest.find.names import LABEL_EXTENSIONS, MEDIA_EXTENSIONS, TENSOR_EXTENSIONS, nfc, split_name
from packlake._ingest.layouts.roles import MEDIA_NAMES, media_rank

_PICTURES = MEDIA_EXTENSIONS | set(MEDIA_NAMES)
_PICTURE_WORD = re.compile(r"\w+_(image|img|video|mask)|mask")  # as in k.input_image
_SIDECARS = {*CAPTION_NAMES, *LABEL_EXTENSIONS, "json"}
_ROLE = re.compile(r"(?i)(\w+_)?(mask|control|condition|conditioning|depth|thumbnail|seg|ref)s?([_.]?\d+|_image|_map)?")
_LABEL = re.compile(r"[\w-]{1,32}(\.[\w-]{1,32})?")
_ONETRAINER = {"-masklabel": "mask", "-condlabel": "control"}
_MOST_LABELS = 32


@dataclass(slots=True)
class FileGroup:
    """The files of one sample, each as its suffix ("jpg", "mask.png") and its name."""

    stem: str
    blobs: list[tuple[str, str]] = field(default_factory=list)
    sidecars: list[tuple[str, str]] = field(default_factory=list)
    is_twin: bool = False
    """True if another sample has the same stem, as 1.jpg and 1.png have."""


@dataclass(frozen=True)
class PairingRules:
    """What decides how names are paired, other than the names themselves."""

    named: Collection[str]
    """The labels and extensions that --media and --blob name."""
    in_archive: bool
    """Whether the folder is an archive's. There k.jpg and k.png can be one sample, as in WebDataset."""
    exported: bool
    """True for a shard that `export` wrote, in which every stem ends at the first dot."""
    tensors_are_samples: Callable[[], bool]
    """Tells whether a tensor without a picture is a sample.

    Among pictures it is a trainer's cache or a model, unless it is k.latent.pt beside k.txt.
    """


def is_picture(extension: str) -> bool:
    """Tell whether an extension is that of a picture or a video, or a word that WebDataset uses for one."""
    return extension in _PICTURES or bool(_PICTURE_WORD.fullmatch(extension))


def pair_files(names: list[str], standalone: Collection[str], rules: PairingRules) -> tuple[list[FileGroup], list[str]]:
    """Return the samples of a folder, and the names that belong to none.

    `standalone` has the names that are samples whatever they are called: folders of frames, and a manifest's files.
    """
    pictures: dict[str, list[tuple[str, str]]] = {}
    others: list[tuple[str, str, str]] = []
    unused = []
    for name in names:
        stem, extension = split_name(name)
        if is_picture(extension) or (extension in rules.named and extension not in TENSOR_EXTENSIONS):
            if name not in standalone and (role := _ONETRAINER.get(stem[-10:].lower())):
                stem = f"{stem[:-10]}.{role}"
            pictures.setdefault(stem, []).append((extension, name))
        elif name in standalone:
            pictures.setdefault(stem if extension in TENSOR_EXTENSIONS else nfc(name), []).append((extension, name))
        elif extension in _SIDECARS or extension in TENSOR_EXTENSIONS:
            others.append((stem, extension, name))
        else:
            unused.append(name)
    pairing = _Pairing(pictures, others, standalone, rules)
    for stem in sorted(pictures, key=len):  # so that a.jpg has its sample before a.mask.png looks for it
        pairing.add_pictures(stem)
    others.sort(key=lambda other: other[1] not in TENSOR_EXTENSIONS)  # a tensor can begin a sample
    unused += [name for stem, extension, name in others if not pairing.add_other(stem, extension, name)]
    return sorted(pairing.groups, key=lambda group: group.blobs[0][1]), sorted(unused)


class _Pairing:
    """Builds the groups of one folder. A label counts as such if most stems have it, or if it is a known role."""

    def __init__(
        self,
        pictures: dict[str, list[tuple[str, str]]],
        others: list[tuple[str, str, str]],
        standalone: Collection[str],
        rules: PairingRules,
    ) -> None:
        self.groups: list[FileGroup] = []
        self._pictures, self._standalone, self._rules = pictures, standalone, rules
        self._by_stem: dict[str, list[FileGroup]] = {}
        self._captioned = {stem for stem, extension, _ in others if extension in CAPTION_NAMES}
        self._captioned.update(split_name(name)[0] for name in standalone)
        self._described = self._captioned | {stem for stem, extension, _ in others if extension in _SIDECARS}
        self._text_labels = Counter(stem.partition(".")[2] for stem, _, _ in others if "." in stem)
        self._labels: dict[str, set[str]] = {}
        """What stands before a picture's first dot → what stands between that and the extension."""
        for first, _, label in (stem.partition(".") for stem in pictures if "." in stem):
            self._labels.setdefault(first, set()).add(_without_number(label))
        self._firsts = len({stem.partition(".")[0] for stem in pictures})
        self._uses = Counter(label for labels in self._labels.values() for label in labels)
        self._usual = {label for label, count in self._uses.items() if 2 * count > self._firsts}
        self._twins_are_one = rules.exported or (rules.in_archive and self._twins_are_regular())

    def add_pictures(self, stem: str) -> None:
        """Give the pictures of a stem to the sample whose labelled files they are, or begin samples with them."""
        base = self._base_of(stem)
        files = [(f"{stem[len(base) + 1 :]}.{extension}".lstrip("."), name) for extension, name in self._pictures[stem]]
        if base in self._by_stem:
            for group in self._by_stem[base]:
                group.blobs += files
        elif len(files) == 1 or base != stem or not self._are_apart(files):
            self._by_stem[stem] = self._begin(base, files)  # k.image.jpg may have both k.json and k.image.txt
            if base != stem and (len(self._labels.get(base, ())) > 1 or self._rules.exported):
                del self._by_stem[stem]
        else:
            for twin in files:
                self._begin(stem, [twin])[-1].is_twin = True

    def add_other(self, stem: str, extension: str, name: str) -> bool:
        """Give a tensor or a sidecar to the sample with the longest stem that begins its name, if there is one."""
        is_tensor = extension in TENSOR_EXTENSIONS
        base = next((base for base in (stem, *_beginnings(stem)) if base in self._by_stem), None)
        if base is None:
            base, _, label = stem.partition(".")
            is_meant = (label.lower() or extension) in self._rules.named or (label and base in self._described)
            if not is_tensor or not (is_meant or self._rules.exported or self._rules.tensors_are_samples()):
                return False
            self._begin(base, [])
        label, groups = stem[len(base) + 1 :], self._by_stem[base]
        first_word, _, rest = label.partition(".")
        if (
            first_word.lower() in MEDIA_EXTENSIONS and not self._rules.exported
        ):  # a.jpg.txt is for a.jpg, and not for a.png
            groups = [group for group in groups if any(suffix == first_word.lower() for suffix, _ in group.blobs)]
            label = rest or first_word.lower()
        elif label and not (is_tensor or self._rules.exported or self._is_text_label(label)):
            return False
        for group in groups:
            (group.blobs if is_tensor else group.sidecars).append((f"{label}.{extension}".lstrip("."), name))
        return bool(groups)

    def _begin(self, stem: str, files: list[tuple[str, str]]) -> list[FileGroup]:
        self.groups.append(FileGroup(stem, files))
        self._by_stem.setdefault(stem, []).append(self.groups[-1])
        return self._by_stem[stem]

    def _base_of(self, stem: str) -> str:
        """Return the stem of a picture's sample: `k` for k.mask.png, but `photo.v1` for photo.v1.jpg."""
        first = stem.partition(".")[0]
        if first == stem or self._rules.exported:
            return first
        base = next((base for base in _beginnings(stem) if base in self._by_stem or base in self._described), first)
        label = stem[len(base) + 1 :]
        is_listed = any(name in self._standalone for _, name in self._pictures[stem])
        if is_listed or not _LABEL.fullmatch(label) or label.lower() in MEDIA_EXTENSIONS:
            return stem
        if label.lower() in self._rules.named:
            return base
        if _ROLE.fullmatch(label):
            return (
                base if base in self._by_stem or len(self._labels[first]) > 1 or stem not in self._described else stem
            )
        has_own_text = stem in self._captioned or (stem in self._described and base not in self._captioned)
        is_alone = len(self._labels[first]) == 1 and base not in self._pictures
        if (has_own_text and not is_alone) or (len(self._labels[first]) > _MOST_LABELS and base not in self._pictures):
            return stem
        is_usual = base == first and not self._usual.isdisjoint(self._labels[first])
        if label[0].isdigit():  # cat.1.jpg and cat.2.jpg are samples, unless they share cat.txt as other stems' do
            return base if base in self._described and is_usual else stem
        words = {other for other in self._labels[first] if not _ROLE.fullmatch(other)}
        if base in self._pictures or len(words) > 1:  # a picture would cease to be a sample
            word = _without_number(label)
            is_usual = is_usual and self._usual.issuperset({word} if base in self._pictures else words)
            is_asked = any(other.lower() in self._rules.named for other in words)
            if not (self._rules.in_archive or is_asked):  # john.jpg and john.smith.jpg, or 01.jan.jpg and 01.feb.jpg
                return base if base in self._described and is_usual and self._uses[word] > 1 else stem
        return base if base in self._described or (is_usual and (self._firsts > 1 or base in self._pictures)) else stem

    def _is_text_label(self, label: str) -> bool:
        """Tell whether this is a sidecar's label. The 0001 of a.0001.txt is one only if most samples have it."""
        is_usual = 2 * self._text_labels[label] > len(self.groups)
        return bool(_LABEL.fullmatch(label)) and label.lower() != "json" and (is_usual or not label[0].isdigit())

    def _twins_are_regular(self) -> bool:
        """Tell whether k.jpg with k.png is the rule here, and not a mix such as 1.jpg, 1.png and 2.png."""
        twinned = [files for files in self._pictures.values() if len(files) > 1]
        alone = {files[0][0] for stem, files in self._pictures.items() if len(files) == 1 and "." not in stem}
        further = (sorted((extension for extension, _ in files), key=media_rank)[1:] for files in twinned)
        is_mixed = any(alone.intersection(extensions) for extensions in further)
        return 2 * len(twinned) > self._firsts or not is_mixed

    def _are_apart(self, twins: list[tuple[str, str]]) -> bool:
        """Tell whether pictures that differ only in their extension are a sample each."""
        if all(name in self._standalone or nfc(name) in self._captioned for _, name in twins):
            return True
        return not self._twins_are_one and all(extension in MEDIA_EXTENSIONS for extension, _ in twins)


def _without_number(label: str) -> str:
    """Return refs for refs.0."""
    return re.sub(r"(?<=\D)\.\d+$", "", label)


def _beginnings(stem: str) -> Iterator[str]:
    """Yield a.b and then a, for a.b.c."""
    while "." in stem:
        yield (stem := stem.rpartition(".")[0])
