"""Figures printed in the papers, to be shown beside ours. None of them is a result of this code."""

WAYS = {  # the numbers of classes in FUSION's tables
    "omniglot": (10, 50, 75, 100, 150, 200),
    "mini_imagenet": (2, 4, 6, 8, 10),
    "cifar100": (2, 4, 6, 8, 10),
    "cub": (2, 10, 20, 30, 40),
    "slimagenet64": (5, 10, 20, 30, 40, 50),
}

# FUSION, Tables 1, 2, 6, 7, 10 and 11: finetune accuracy at each of WAYS, by the name of our run
FUSION: dict[str, tuple[float, ...]] = {
    "omniglot-oracle-oml": (88.4, 74.0, 69.8, 57.4, 51.6, 47.9),
    "omniglot-oracle-anml": (86.9, 63.0, 60.3, 56.5, 45.4, 37.1),
    "omniglot-oracle-meml": (94.2, 81.3, 80.0, 76.5, 68.8, 66.6),
    "omniglot-oracle-memlx": (94.2, 75.2, 75.0, 67.2, 58.9, 55.4),
    "omniglot-oml": (74.6, 32.5, 30.6, 25.8, 19.9, 16.1),
    "omniglot-anml": (72.2, 46.5, 43.7, 37.9, 26.5, 20.8),
    "omniglot-meml": (89.0, 48.9, 46.6, 37.0, 29.3, 25.9),
    "omniglot-memlx": (82.8, 50.6, 49.8, 42.0, 34.9, 31.0),
    "mini_imagenet-oracle-oml": (50.0, 31.9, 27.0, 16.7, 13.9),
    "mini_imagenet-oracle-meml": (66.0, 33.0, 28.0, 29.1, 21.1),
    "mini_imagenet-oracle-memlx": (74.0, 60.0, 36.7, 51.3, 40.1),
    "mini_imagenet-oml": (49.3, 41.0, 19.2, 18.2, 12.0),
    "mini_imagenet-meml": (70.0, 48.4, 36.0, 34.0, 21.6),
    "mini_imagenet-memlx": (72.0, 45.0, 50.0, 45.6, 29.9),
    "cifar100-oracle-oml": (66.0, 45.0, 34.0, 30.0, 29.5),
    "mini_imagenet-oracle-meml-to-cifar100": (70.0, 56.0, 46.7, 45.3, 35.6),
    "mini_imagenet-meml-to-cifar100": (64.0, 42.0, 43.3, 49.4, 31.8),
    "cub-oracle-oml": (50.0, 13.9, 25.8, 4.5, 8.9),
    "omniglot-oracle-meml-to-cub": (44.0, 49.1, 32.7, 27.0, 25.1),
    "omniglot-meml-to-cub": (66.0, 53.3, 28.3, 26.2, 25.6),
    "slimagenet64-oracle-oml": (24.0, 14.3, 15.9, 5.0, 9.4, 2.0),
    "slimagenet64-oracle-meml": (31.2, 23.8, 25.3, 5.5, 7.2, 5.7),
    "slimagenet64-oracle-memlx": (32.8, 17.2, 25.2, 9.4, 9.1, 4.3),
    "slimagenet64-oml": (22.4, 16.1, 23.3, 3.8, 8.9, 2.1),
    "slimagenet64-meml": (27.2, 16.1, 26.4, 4.2, 8.1, 2.3),
    "slimagenet64-memlx": (20.0, 13.9, 21.4, 4.5, 8.9, 2.4),
    "sela-oml": (50.0, 25.0, 18.0, 31.3, 15.0),
    "sela-64": (50.0, 35.0, 17.3, 31.3, 17.0),
    "sela-256": (64.0, 31.0, 17.3, 32.5, 18.3),
}

# FUSION, Table 3: minutes and megabytes on a Titan X
FUSION_3 = {
    "omniglot-oml": (92, 2239),
    "omniglot-meml": (47, 743),
    "omniglot-memlx": (61, 737),
    "mini_imagenet-oml": (464, 3111),
    "mini_imagenet-meml": (238, 1147),
    "mini_imagenet-memlx": (292, 1149),
}

# Meta-Aug, Table 2: ACC on orders 1 to 4. BERT-base at full size, best 3 of 5 trials
META_AUG: dict[str, tuple[float, ...]] = {
    "pscl-labels1": (9.0, 4.4, 8.5, 6.6),
    "meta-aug-labels1": (58.7, 59.9, 58.0, 53.5),
    "ss-mtl-labels1": (60.5, 60.5, 62.3, 61.2),
    "pscl-labels5": (9.7, 3.7, 9.0, 7.3),
    "meta-aug-labels5": (57.3, 63.4, 60.5, 53.3),
    "ss-mtl-labels5": (61.5, 62.8, 61.8, 62.0),
    "fscl": (63.2, 66.3, 65.8, 60.5),
}
META_AUG |= {f"literal-labels{n}": META_AUG[f"meta-aug-labels{n}"] for n in (1, 5)}

# Meta-Aug, Tables 2, 4 and 5: the mean of the four orders, with 1 label a class and with 5
META_AUG_MEANS = {"fscl": 64.0} | {
    f"{name}-labels{labels}": value
    for name, row in {
        "pscl": (7.1, 7.4),
        **dict.fromkeys(("meta-aug", "literal", "trained-head"), (57.5, 58.6)),
        "ss-mtl": (61.1, 62.0),
        "no-augmentation": (50.4, 52.9),
        "head-labels": (51.8, 50.7),
        "neither": (44.9, 44.9),
        "meta-none": (51.7, 53.2),
        "meta-weak": (51.6, 53.8),
    }.items()
    for labels, value in zip((1, 5), row, strict=True)
}

# Meta-Aug, Table 3: for each order, the forgetting of its tasks in that order, and then their mean
META_AUG_3 = {
    "pscl": (
        (26.6, 76.8, 88.9, 23.5, 63.2, 55.8),
        (82.8, 58.8, 84.9, 40.0, 42.9, 61.9),
        (23.6, 62.4, 21.1, 91.0, 84.9, 56.6),
        (66.9, 36.0, 33.1, 43.1, 92.1, 54.2),
    ),
    "meta-aug": (
        (6.2, 17.2, 3.9, 2.5, 11.3, 8.2),
        (1.0, 5.0, 5.0, -0.4, 0.1, 2.1),
        (2.3, 12.8, 0.9, 3.8, 5.2, 5.0),
        (25.2, 11.7, 14.7, -13.0, 2.7, 8.3),
    ),
    "ss-mtl": (
        (3.1, 6.2, 0.6, 11.4, -1.2, 4.0),
        (1.4, -0.5, 4.6, 4.4, 4.0, 2.8),
        (5.8, 1.2, 5.3, 0.9, 5.4, 3.7),
        (3.4, 5.5, 7.3, 1.7, -0.2, 3.5),
    ),
}

# FUSION, Table 4: accuracy by (dataset, method), for each size of buffer.
# DER++ is from Buzzega et al. 2020
TABLE_4: dict[tuple[str, str], dict[int | None, float]] = {
    key: dict(zip((200, 500, 5120) if len(row) > 1 else (None,), row, strict=True))
    for key, row in {
        ("mnist", "lwf"): (19.62,),
        ("mnist", "ewc"): (20.07,),
        ("mnist", "si"): (20.28,),
        ("mnist", "hal"): (79.80, 86.80, 88.68),
        ("mnist", "gem"): (78.85, 85.86, 95.72),
        ("mnist", "er"): (78.23, 88.67, 94.52),
        ("mnist", "mer"): (79.90, 88.38, 94.58),
        ("mnist", "derpp"): (85.61, 91.00, 95.30),
        ("mnist", "meml"): (84.63, 90.85, 96.04),
        ("mnist", "memlx"): (89.94, 92.11, 94.88),
        ("cifar10", "lwf"): (19.60,),
        ("cifar10", "ewc"): (19.52,),
        ("cifar10", "si"): (19.49,),
        ("cifar10", "icarl"): (51.04, 49.08, 53.77),
        ("cifar10", "hal"): (32.72, 46.24, 66.26),
        ("cifar10", "gem"): (28.91, 23.81, 25.26),
        ("cifar10", "er"): (47.88, 59.01, 83.65),
        ("cifar10", "derpp"): (64.88, 72.70, 85.24),
        ("cifar10", "meml"): (54.33, 66.41, 83.91),
        ("cifar10", "memlx"): (51.98, 63.25, 83.95),
    }.items()
}

# FUSION, Tables 5 and 9: by (method, training shots),
# at 5-way 1-shot, 5-way 5-shot, 20-way 1-shot and 20-way 5-shot
FEW_SHOT: dict[tuple[str, int], tuple[float, ...]] = {
    ("cactus-balanced", 5): (60.50, 84.00, 40.50, 67.62),
    ("cactus-unbalanced", 5): (62.50, 85.50, 42.62, 71.87),
    ("cactus-balanced", 15): (67.00, 86.00, 32.50, 64.62),
    ("cactus-unbalanced", 15): (72.00, 89.00, 40.00, 66.25),
    ("anil", 5): (92.00, 94.00, 74.50, 92.25),
    ("maml", 5): (88.00, 99.50, 74.62, 92.75),
    ("meml", 5): (95.00, 99.95, 85.63, 96.25),
    ("memlx", 5): (92.50, 100.00, 87.50, 97.50),
}
