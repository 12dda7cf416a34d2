"""Cache the T5 embedding of every caption that training can draw, and load batches that carry them.

pip install transformers
python examples/cache_text.py LAKE
"""

import sys

import torch
from transformers import AutoTokenizer, T5EncoderModel

import packlake

MODEL = "google-t5/t5-small"
# Prefixes are random, so `variants` fixes two draws for each row. Dropout stays fresh in every epoch.
SETTINGS = {
    "batch_size": 8,
    "size": packlake.Buckets(256),
    "captions": packlake.Captions(prefix_rate=0.5, dropout=0.1),
    "variants": 2,
}


class T5:
    def __init__(self):
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = T5EncoderModel.from_pretrained(MODEL).to(self.device).eval()

    def __call__(self, batch):
        tokens = self.tokenizer(batch["caption"], padding=True, truncation=True, return_tensors="pt").to(self.device)
        states = self.model(**tokens).last_hidden_state.bfloat16()
        # A list stores each caption at its own length. Training pads them again, and adds the mask.
        return {"embeds": [own[real] for own, real in zip(states, tokens.attention_mask.bool(), strict=True)]}


def main(path):
    images = packlake.open(path).select("kind = 'image'")
    report = packlake.derive(packlake.Dataset(images, **SETTINGS), T5, name="t5", revision=MODEL, on="caption")
    print(f"{report.computed} computed, {report.done_before} done before")
    for batch in packlake.Loader(packlake.Dataset(images, derived={"t5": MODEL}, **SETTINGS)):
        embeds, mask = batch["t5"]["embeds"], batch["t5"]["embeds_mask"]
        print(f"pixels {list(batch['pixels'].shape)}, embeds {list(embeds.shape)}, tokens {mask.sum(1).tolist()}")


if __name__ == "__main__":
    main(sys.argv[1])
