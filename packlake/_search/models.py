"""Hugging Face models that turn pictures, and perhaps texts, into vectors. No code of a model's own is ever run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash

from packlake._errors import PacklakeError, listed
from packlake._search.extra import import_extra
from packlake._search.labels import ModelLabel

_FILES_OF_A_MODEL = (".safetensors", ".bin", "config.json")
_USUAL_SIDE, _USUAL_TOKENS = 384, 77


def pinned_label(label: ModelLabel) -> ModelLabel:
    """Return the label of the weights that a name, a name with a revision, or a folder stands for now."""
    folder = Path(label.place).expanduser()
    if folder.is_dir():
        digest = xxhash.xxh3_128()
        for path in sorted(path for path in folder.iterdir() if path.name.endswith(_FILES_OF_A_MODEL)):
            with path.open("rb") as file:
                while block := file.read(1 << 24):
                    digest.update(block)
        if label.revision not in (None, digest.hexdigest()):
            raise PacklakeError(
                f"The model in {folder} has changed since its vectors were made. Put the earlier files back, or run "
                "packlake embed with another --name."
            )
        return ModelLabel(str(folder.resolve()), digest.hexdigest())
    with _loading(label) as transformers:
        config = transformers.utils.cached_file(label.place, "config.json", revision=label.revision)
        if config is None:
            raise OSError("it has no config.json")
    return ModelLabel(label.place, Path(config).parent.name)  # the Hub's cache has a folder for each commit


class EmbeddingModel:
    """A vision or CLIP-like model. Its weights are loaded when the first vector is asked for.

    Args:
        label: the model, as `pinned_label` gives it.
    """

    def __init__(self, label: ModelLabel) -> None:
        self.label = label
        self._config = self._load("AutoConfig")
        self._processor = self._load("AutoImageProcessor")
        with _loading(label) as transformers:
            kind = transformers.MODEL_MAPPING.get(type(self._config), None)
        self.has_text_side = hasattr(kind, "get_text_features")

    @property
    def side(self) -> int:
        """The side, in pixels, that the model's own preprocessing first scales a picture to."""
        size = dict(getattr(self._processor, "size", None) or {})
        side = max(size.get(key) or 0 for key in ("shortest_edge", "height", "width")) or _USUAL_SIDE
        return int(side / (getattr(self._processor, "crop_pct", None) or 1))

    @torch.no_grad()
    def embed_pictures(self, pictures: torch.Tensor) -> torch.Tensor:
        """Return unit vectors, on the same device, for uint8 pictures of the shape (n, 3, height, width).

        A model without a text side also sees each picture mirrored. By itself DINOv2 gives one mirrored copy in ten a
        cosine below 0.9. A CLIP-like model sees it only as it is, since mirrored writing would spoil captions' fits.
        """
        vectors = self._model_vectors(pictures)
        if self.has_text_side:
            return vectors
        return torch.nn.functional.normalize(vectors + self._model_vectors(pictures.flip(-1)))

    def _model_vectors(self, pictures: torch.Tensor) -> torch.Tensor:
        """Return the model's unit vectors for pictures as they are: its pooled output, or else its first token."""
        network, has_pooler = self._network
        network.to(pictures.device)
        inputs = self._processor(images=pictures, return_tensors="pt").to(pictures.device)
        with _mixed_precision(pictures.device):
            output = network.get_image_features(**inputs) if self.has_text_side else network(**inputs)
        vectors = getattr(output, "pooler_output", None) if has_pooler else None
        if vectors is None:
            states = output.last_hidden_state
            vectors = states[:, 0] if states.ndim == 3 else states.mean((2, 3))
        return torch.nn.functional.normalize(vectors.flatten(1).float())

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str], device: torch.device | None = None) -> torch.Tensor:
        """Return unit vectors for texts, each cut to as many tokens as the model takes."""
        device = device or torch.device("cpu")
        network = self._network[0].to(device)
        tokens = getattr(self._config.get_text_config(), "max_position_embeddings", _USUAL_TOKENS)
        # SigLIP reads the last position, so it needs the padding that it was trained with. CLIP ignores padding.
        inputs = self._tokenizer(
            list(texts),
            padding="max_length",
            truncation=True,
            max_length=min(tokens, self._tokenizer.model_max_length),
            return_tensors="pt",
        )
        with _mixed_precision(device):
            vectors = network.get_text_features(**inputs.to(device)).pooler_output
        return torch.nn.functional.normalize(vectors.float())

    @cached_property
    def _network(self) -> tuple[Any, bool]:
        """The model, and whether it has a trained pooler. That of a classifier's backbone would be random numbers."""
        network, loaded = self._load("AutoModel", dtype=torch.float32, output_loading_info=True)
        if untrained := sorted(key for key in loaded["missing_keys"] if not key.startswith("pooler.")):
            raise PacklakeError(f"The model {self.label} lacks the weights {listed(untrained, 3)}. Choose another.")
        return network.eval(), not loaded["missing_keys"]

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load("AutoTokenizer")

    def _load(self, kind: str, **options: Any) -> Any:
        with _loading(self.label) as transformers:
            return getattr(transformers, kind).from_pretrained(
                self.label.place, revision=self.label.revision, trust_remote_code=False, **options
            )


@contextmanager
def _loading(label: ModelLabel) -> Iterator[Any]:
    """Yield transformers, without its reports of what it loads. Its errors leave as PacklakeError."""
    transformers = import_extra("transformers")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    except Exception as error:
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise PacklakeError(
            f'The model "{label}" cannot be loaded: {reason}. It must be a vision or CLIP-like model that transformers '
            "knows: its name on the Hugging Face Hub, such as facebook/dinov2-small, or its folder."
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def _mixed_precision(device: torch.device) -> torch.autocast:
    is_quicker = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast("cuda" if is_quicker else "cpu", torch.bfloat16, enabled=is_quicker)
