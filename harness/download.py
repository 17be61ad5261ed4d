"""Downloads that are kept only when they are whole and right."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from harness.files import atomic
from harness.messages import UserError, progress


def download(url: str, path: Path, md5: str) -> Path:
    """Fetch `url` to `path`. A file that is already there is used as it is."""
    if path.exists():
        return path
    advice = f"Try again, or put the file at {path}"
    request = urllib.request.Request(url, headers={"User-Agent": "few-label-continual-learning"})
    checksum = hashlib.md5(usedforsecurity=False)
    try:
        with urllib.request.urlopen(request, timeout=60) as response, atomic(path) as file:
            with progress(total=response.length, desc=path.name, unit="B", unit_scale=True, delay=1) as bar:
                while block := response.read(1 << 20):
                    checksum.update(block)
                    bar.update(file.write(block))
            if checksum.hexdigest() != md5:
                page = response.headers.get_content_type() == "text/html"
                cause = "a web page in place of the data" if page else "a cut-off or changed file (wrong checksum)"
                raise UserError(f"{url} gave {cause}. {advice}")
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"cannot download {url}: {error}. {advice}") from error
    return path
