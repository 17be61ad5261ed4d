"""The nltk data behind synonyms, fetched once if it is missing."""

import io

from harness.messages import UserError, say

PACKAGES = ("wordnet", "averaged_perceptron_tagger_eng")


def installed(package: str) -> bool:
    import nltk

    for name in (f"corpora/{package}", f"corpora/{package}.zip", f"taggers/{package}"):
        try:
            return bool(nltk.data.find(name))
        except LookupError:
            continue
    return False


def require_wordnet() -> None:
    """Call this before nlpaug does: it would download a tagger that current nltk cannot use."""
    import nltk

    for package in PACKAGES:
        if not installed(package):
            say(f"Downloading nltk's {package}")
            nltk.download(package, quiet=True, print_error_to=io.StringIO())
            if not installed(package):
                raise UserError(
                    f"synonyms need nltk's {package}, which could not be downloaded: "
                    f"run 'python -m nltk.downloader {' '.join(PACKAGES)}', or pass --no-synonyms"
                )
