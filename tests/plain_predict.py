"""The least that predicting can do, for the benchmark: decode, and run the network in batches.

python -m tests.plain_predict ENCODER FOLDER|CSV
"""

import csv
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image


def batches(items, size):
    return (items[start : start + size] for start in range(0, len(items), size))


@torch.no_grad()
def main(encoder, data):
    model = transformers.AutoModel.from_pretrained(encoder)
    if Path(data).is_dir():
        processor = transformers.AutoImageProcessor.from_pretrained(encoder)
        for paths in batches(sorted(Path(data).rglob("*.jpg")), 64):
            model(
                **processor(
                    [Image.open(path).convert("RGB") for path in paths], return_tensors="pt"
                )
            )
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
        with open(data, newline="") as file:
            texts = [row["text"] for row in csv.DictReader(file)]
        for batch in batches(texts, 64):
            model(
                **tokenizer(
                    batch, padding=True, truncation=True, max_length=128, return_tensors="pt"
                )
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
