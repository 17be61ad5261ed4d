"""Any Hugging Face text encoder as a function from texts to vectors, with little padding."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
lazy import transformers
lazy from transformers import logging

from harness.device import Compute, to_device
from harness.files import digest, read_tensors, write_tensors
from harness.messages import UserError, first_line

# On a CPU this bounds the memory of a backward pass through BERT-base to about 1 GB.
TOKENS_A_PASS = {"cpu": 1024, "cuda": 16384}


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' progress bars, and its warnings about unused pretraining heads."""
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if had_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def load_pretrained(name: str, reads: str) -> tuple[Any, Any]:
    """A model that reads "input_ids" or "pixel_values", and its tokenizer or image processor."""
    with quietly():
        # A copy on disk comes first. Without a network, asking the hub takes minutes of retries.
        with suppress(Exception):
            return load_checked(name, reads, local=True)
        try:
            return load_checked(name, reads, local=False)
        except Exception as error:  # the library raises a dozen kinds
            raise UserError(f"cannot load the encoder {name}: {first_line(error)}") from error


def load_checked(name: str, reads: str, *, local: bool) -> tuple[Any, Any]:
    for_texts = reads == "input_ids"
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": local}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)  # for a pooler that the files lack, which we never use
        model, report = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **options
        )
    if reads not in inspect.signature(model.forward).parameters:
        raise ValueError(f"it is not {'a text' if for_texts else 'an image'} encoder")
    for key in sorted(report["missing_keys"]):
        if not key.startswith(("pooler", "decoder")):
            raise ValueError(f"it lacks weights for {key}")
    if not for_texts:
        return model.eval(), transformers.AutoImageProcessor.from_pretrained(name, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("its tokenizer's files are missing")
    return model.eval(), tokenizer


class Encoder(nn.Module):
    """The mean of the last layer over a text's first `max_tokens` tokens. Dropout is off."""

    def __init__(self, name: str, max_tokens: int, compute: Compute) -> None:
        super().__init__()
        model, self.tokenizer = load_pretrained(name, "input_ids")
        positions = getattr(model.config, "max_position_embeddings", max_tokens)
        limit = min(self.tokenizer.model_max_length, positions)
        if max_tokens > limit > 0:
            raise UserError(f"{name} takes at most {limit} tokens: lower --max-tokens")
        # The E5 models were trained with a prefix. A saved copy has it in its config.
        usual_prefix = "query: " if "e5-" in Path(name).name else ""
        self.prefix = getattr(model.config, "text_prefix", usual_prefix)
        model.config.text_prefix = self.prefix
        if compute.bf16 and compute.device.type == "cpu":
            model.set_attn_implementation("eager")  # the fused form is twice as slow on AMD's cores
        self.model = model.to(compute.device)
        self.max_tokens = max_tokens
        self.compute = compute
        self.size = int(model.config.hidden_size)

    def digest(self) -> str:
        return digest(*self.model.parameters())

    def save(self, folder: Path) -> None:
        """As a Hugging Face folder, which `--encoder` takes."""
        with quietly():
            self.model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    def forward(self, texts: Sequence[str]) -> Tensor:
        """(N, size). A text that is there twice is encoded once."""
        distinct = list(dict.fromkeys(texts))
        if not distinct:
            return torch.empty(0, self.size, device=self.compute.device)
        places: dict[str, int] = {}
        vectors = []
        for rows, tokens in self.pieces(distinct):
            vectors.append(self.encode_tokens(tokens))
            for row in rows:
                places[distinct[row]] = len(places)
        order = np.array([places[text] for text in texts])
        return torch.cat(vectors)[to_device(order, self.compute.device)]

    def pieces(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, list[list[int]]]]:
        """Groups of texts of like length, each for one pass: their rows, and their tokens."""
        characters = 40 * self.max_tokens  # so that a whole book is not tokenised
        short = [self.prefix + text[:characters] for text in texts]
        tokens = self.tokenizer(short, truncation=True, max_length=self.max_tokens)["input_ids"]
        lengths = np.array([max(1, len(ids)) for ids in tokens])
        waiting = np.argsort(-lengths, kind="stable")
        while len(waiting):
            count = max(1, TOKENS_A_PASS[self.compute.device.type] // int(lengths[waiting[0]]))
            rows, waiting = np.split(waiting, [count])
            yield rows, [tokens[row] for row in rows]

    def encode_tokens(self, tokens: list[list[int]]) -> Tensor:
        lengths = np.array([max(1, len(ids)) for ids in tokens])
        padded = np.full((len(tokens), lengths.max()), self.tokenizer.pad_token_id or 0)
        for line, ids in zip(padded, tokens, strict=True):
            line[: len(ids)] = ids
        inputs = to_device(padded, self.compute.device)  # (N, T)
        mask = to_device(np.arange(lengths.max()) < lengths[:, None], self.compute.device)
        network = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model
        with self.compute.autocast():
            states = network(input_ids=inputs, attention_mask=mask.long()).last_hidden_state
        return (states * mask[..., None]).float().sum(dim=1) / mask.sum(dim=1, keepdim=True)

    def backward_in_pieces(
        self, mean_loss: Callable[[list[str], Tensor], Tensor], texts: list[str], labels: Tensor
    ) -> Tensor:
        """`mean_loss(texts, labels).backward()` in a fraction of the memory. Returns the loss."""
        # A piece has few of the vocabulary's words. A whole table for each is slow on a CPU.
        words = self.model.get_input_embeddings()
        words.sparse = self.compute.device.type == "cpu"
        losses = []
        for rows, _ in self.pieces(texts):
            loss = mean_loss([texts[row] for row in rows], labels[to_device(rows, labels.device)])
            share = loss * (len(rows) / len(texts))
            share.backward()
            losses.append(share.detach())
        words.sparse = False
        words.weight.grad = words.weight.grad.to_dense()
        return torch.stack(losses).sum()


def remembering(encoder: Encoder, cache: Path | None) -> Callable[[Sequence[str]], Tensor]:
    """For an encoder that never changes: each text is encoded once, and its vector is on the CPU.

    A `cache` shares that work between runs. Its files never change once they are written, so
    machines that share a disk need no lock.
    """
    name = digest(encoder.digest(), encoder.prefix, encoder.max_tokens, encoder.compute.bf16)
    folder = cache and cache / f"vectors-{name}"
    vectors: dict[str, np.ndarray] = {}
    already_read: set[Path] = set()

    def read_new_files(folder: Path) -> None:
        for path in sorted(set(folder.glob("*.pt")) - already_read):
            already_read.add(path)
            try:
                texts, encoded = read_tensors(path)
                vectors.update(zip(texts, encoded.numpy(), strict=True))
            except UserError, FileNotFoundError:  # its texts will be encoded again
                path.unlink(missing_ok=True)

    @torch.no_grad()
    def recall(texts: Sequence[str]) -> Tensor:
        if folder and any(text not in vectors for text in texts):
            read_new_files(folder)
        new = [text for text in dict.fromkeys(texts) if text not in vectors]
        encoded = encoder(new).cpu()
        vectors.update(zip(new, encoded.numpy(), strict=True))
        if folder and new:
            path = folder / f"{digest(new)}.pt"
            write_tensors(path, (new, encoded))
            already_read.add(path)
        rows = np.array([vectors[text] for text in texts], np.float32)
        return torch.from_numpy(rows).view(-1, encoder.size)

    return recall
