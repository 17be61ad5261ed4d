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
