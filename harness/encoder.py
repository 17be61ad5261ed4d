"""Any Hugging Face text encoder as a function from texts to vectors, with next to no work spent on padding."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.device import Compute, to_device
from harness.files import digest
from harness.messages import UserError, first_line

# Tokens in one pass. On a CPU this bounds the memory of a backward pass through BERT-base to about 1 GB.
TOKENS_A_PASS = {"cpu": 1024, "cuda": 16384}


def load_pretrained(name: str, reads: str) -> tuple[Any, Any]:
    """A model that reads "input_ids" or "pixel_values", in evaluation mode, and its tokenizer or image processor."""
    import transformers

    transformers.logging.set_verbosity_error()  # unused pretraining heads are no news
    transformers.logging.disable_progress_bar()
    kind, preparer = ("a text", "AutoTokenizer") if reads == "input_ids" else ("an image", "AutoImageProcessor")

    def load(*, local: bool) -> tuple[Any, Any]:
        options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": local}
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # for a pooler that the files lack, which we never use
            model, report = transformers.AutoModel.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **options
            )
        if model.main_input_name != reads:
            raise ValueError(f"it is not {kind} encoder")
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith(("pooler", "decoder"))):
            raise ValueError(f"it lacks weights for {missing[0]}")
        prepare = getattr(transformers, preparer).from_pretrained(name, **options)
        if reads == "input_ids" and len(prepare) <= len(prepare.all_special_ids):
            raise ValueError("its tokenizer's files are missing")
        return model.eval(), prepare

    # A copy on disk comes first. Without a network, asking the hub about it takes minutes of retries.
    with suppress(Exception):
        return load(local=True)
    try:
        return load(local=False)
    except Exception as error:  # the library raises a dozen kinds, depending on what is missing or damaged
        raise UserError(f"cannot load the encoder {name}: {first_line(error)}") from error


class Encoder(nn.Module):
    """The mean of the last layer over a text's first `max_tokens` tokens. Dropout is always off."""

    def __init__(self, name: str, max_tokens: int, compute: Compute) -> None:
        super().__init__()
        model, self.tokenizer = load_pretrained(name, "input_ids")
        limit = min(self.tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", max_tokens))
        if max_tokens > limit > 0:
            raise UserError(f"{name} takes at most {limit} tokens: lower --max-tokens")
        # The E5 models were trained with a prefix. It is noted in the config, which a saved copy takes along.
        self.prefix = getattr(model.config, "text_prefix", "query: " if "e5-" in Path(name).name else "")
        model.config.text_prefix = self.prefix
        if compute.bf16 and compute.device.type == "cpu":
            model.set_attn_implementation("eager")  # PyTorch's fused attention is twice as slow in bf16 on AMD's cores
        self.model = model.to(compute.device)
        self.max_tokens, self.compute, self.size = max_tokens, compute, int(model.config.hidden_size)

    def digest(self) -> str:
        return digest(*self.model.parameters())

    def save(self, folder: Path) -> None:
        """As a Hugging Face folder, which `--encoder` takes."""
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def pieces(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Encode texts of like length together. Yields their places in `texts`, and their vectors."""
        short = [self.prefix + text[: 40 * self.max_tokens] for text in texts]  # so that a whole book is not tokenised
        tokens = self.tokenizer(short, truncation=True, max_length=self.max_tokens)["input_ids"]
        lengths = np.array([max(1, len(ids)) for ids in tokens])
        waiting, device = np.argsort(-lengths, kind="stable"), self.compute.device
        network = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model
        while len(waiting):
            longest = lengths[waiting[0]]
            rows, waiting = np.split(waiting, [max(1, TOKENS_A_PASS[device.type] // longest)])
            ids = np.full((len(rows), longest), self.tokenizer.pad_token_id or 0)
            for line, row in zip(ids, rows, strict=True):
                line[: len(tokens[row])] = tokens[row]
            mask = to_device(np.arange(longest) < lengths[rows, None], device)
            with self.compute.autocast():
                states = network(input_ids=to_device(ids, device), attention_mask=mask.long()).last_hidden_state
            yield rows, (states * mask[..., None]).float().sum(dim=1) / mask.sum(dim=1, keepdim=True)

    def forward(self, texts: Sequence[str]) -> Tensor:
        """(N, size). A text that is there twice is encoded once."""
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        if not places:
            return torch.empty(0, self.size, device=self.compute.device)
        rows, vectors = zip(*self.pieces(list(places)), strict=True)
        order = np.argsort(np.concatenate(rows))[[places[text] for text in texts]]
        return torch.cat(vectors)[to_device(order, self.compute.device)]


def remembering(encoder: Encoder, cache: Path | None) -> Callable[[Sequence[str]], Tensor]:
    """For an encoder that never changes: each text is encoded once, and with a `cache` once for all runs."""
    name = f"vectors-{digest(encoder.digest(), encoder.prefix, encoder.max_tokens, encoder.compute.bf16)}.sqlite"
    if cache:
        cache.mkdir(parents=True, exist_ok=True)
    store = sqlite3.connect(cache / name if cache else ":memory:", timeout=600)
    store.execute("CREATE TABLE IF NOT EXISTS vectors (text TEXT PRIMARY KEY, vector BLOB)")

    vectors: dict[str, bytes] = {}

    @torch.no_grad()
    def recall(texts: Sequence[str]) -> Tensor:
        for text in set(texts).difference(vectors):
            vectors.update(store.execute("SELECT * FROM vectors WHERE text = ?", [text]))
        new = [text for text in texts if text not in vectors]
        vectors.update(zip(new, map(bytes, encoder(new).cpu().numpy()), strict=True))
        with store:
            store.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", [(text, vectors[text]) for text in new])
        return torch.tensor(np.frombuffer(b"".join(vectors[text] for text in texts), np.float32)).view(-1, encoder.size)

    return recall
