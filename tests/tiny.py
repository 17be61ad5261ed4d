"""Tiny encoders and small text tasks, which the tests build for themselves."""

import csv
import random

import torch

TOPICS = {
    "pets": "cat dog rabbit hamster parrot puppy kitten fur",
    "food": "bread cheese soup pasta apple rice butter salt",
    "sport": "goal match team coach race score ball league",
    "money": "bank loan tax price debt coin wage market",
    "sky": "star moon cloud rain sun storm planet wind",
}
FILLERS = "the a of and with very this that some good new old"


def build_encoder(folder):
    import transformers

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *" ".join([FILLERS, *TOPICS.values()]).split(),
    ]
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(
        folder
    )
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(
        folder
    )
    return str(folder)


def build_photo_encoder(folder):
    import transformers

    size = {"height": 16, "width": 16}
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8
    )
    config.initializer_range = 0.3
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor(size={"shortest_edge": 16}, crop_size=size).save_pretrained(
        folder
    )
    return str(folder)


def sentence(topic, rng):
    words = rng.choices(TOPICS[topic].split(), k=rng.randint(3, 7)) + rng.choices(
        FILLERS.split(), k=rng.randint(0, 3)
    )
    return " ".join(rng.sample(words, len(words)))


def write_task(path, topics, labelled, unlabelled, seed=0):
    rng = random.Random(f"{seed} {topics} {labelled}")
    rows = [(sentence(topic, rng), topic) for topic in topics for _ in range(labelled)]
    rows += [(sentence(topic, rng), "") for topic in topics for _ in range(unlabelled)]
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return str(path)


def write_benchmark(folder, rows=200):
    """Small files laid out as Zhang et al.'s. A class is a pair of topics."""
    from harness.text_sets import DATASETS

    rng, topics = random.Random(0), list(TOPICS)
    for name, _, classes in DATASETS.values():
        (folder / name).mkdir(parents=True)
        for split in ("train", "test"):
            with open(folder / name / f"{split}.csv", "w", newline="") as file:
                for i in range(rows):
                    label = i % classes
                    cells = [
                        label + 1,
                        sentence(topics[label % 5], rng),
                        sentence(topics[label // 5], rng),
                    ]
                    csv.writer(file, quoting=csv.QUOTE_ALL).writerow(cells)
    return str(folder)
