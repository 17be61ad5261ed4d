"""Figures printed in the papers, to be shown beside ours. None of them is a result of this code."""

OMNIGLOT_WAYS = (10, 50, 75, 100, 150, 200)

# FUSION, Table 1: finetune accuracy by (dataset, method, oracle), at each number of classes
FUSION: dict[tuple[str, str, bool], dict[int, float]] = {
    ("omniglot", method, oracle): dict(zip(OMNIGLOT_WAYS, row, strict=True))
    for (method, oracle), row in {
        ("oml", True): (88.4, 74.0, 69.8, 57.4, 51.6, 47.9),
        ("anml", True): (86.9, 63.0, 60.3, 56.5, 45.4, 37.1),
        ("meml", True): (94.2, 81.3, 80.0, 76.5, 68.8, 66.6),
        ("memlx", True): (94.2, 75.2, 75.0, 67.2, 58.9, 55.4),
        ("oml", False): (74.6, 32.5, 30.6, 25.8, 19.9, 16.1),
        ("anml", False): (72.2, 46.5, 43.7, 37.9, 26.5, 20.8),
        ("meml", False): (89.0, 48.9, 46.6, 37.0, 29.3, 25.9),
        ("memlx", False): (82.8, 50.6, 49.8, 42.0, 34.9, 31.0),
    }.items()
}

# Meta-Aug, Table 2: ACC by (method, labels a class), on orders 1 to 4. BERT-base at full size, best 3 of 5 trials
META_AUG: dict[tuple[str, int | None], tuple[float, ...]] = {
    ("pscl", 1): (9.0, 4.4, 8.5, 6.6),
    ("meta-aug", 1): (58.7, 59.9, 58.0, 53.5),
    ("ss-mtl", 1): (60.5, 60.5, 62.3, 61.2),
    ("pscl", 5): (9.7, 3.7, 9.0, 7.3),
    ("meta-aug", 5): (57.3, 63.4, 60.5, 53.3),
    ("ss-mtl", 5): (61.5, 62.8, 61.8, 62.0),
    ("fscl", None): (63.2, 66.3, 65.8, 60.5),
}
