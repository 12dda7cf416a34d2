"""Tiny Hugging Face models with random weights, saved as real ones are."""

import torch

_LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _LAYERS | {"image_size": 32, "patch_size": 8}


def tiny_clip(folder, seed=0):
    import transformers

    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz0123456789" for end in ("", "</w>")]
    words = {word: number for number, word in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    text = _LAYERS | {"vocab_size": len(words), "bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    torch.manual_seed(seed)
    config = transformers.CLIPConfig(text_config=text, vision_config=_VISION, projection_dim=64)
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPTokenizer(vocab=words, merges=[]).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(folder)
    return folder


def tiny_classifier(folder):
    """Its backbone has a pooler for which the files hold no weights."""
    import transformers

    torch.manual_seed(0)
    transformers.ViTForImageClassification(transformers.ViTConfig(**_VISION)).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder
