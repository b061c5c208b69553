"""A text, cut into rows of bytes."""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from halfstep._demo.model import BATCH_SIZE, CONTEXT

_SHORTEST = 2 * CONTEXT
_MOST_ROWS = 100_000


def read_text(path: Path | None) -> bytes:
    """The file's bytes, in any encoding, or else the language reference that ships with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    try:
        text = path.read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Give --text a file.") from error
    if len(text) < _SHORTEST:
        size = f"has only {len(text)} bytes" if text else "is empty"
        raise ValueError(f"{path} {size}. Give --text a file of at least {_SHORTEST} bytes.")
    return text


class Rows(Dataset[Tensor]):
    """Overlapping rows, spread evenly over the text."""

    def __init__(self, text: bytes) -> None:
        self._bytes = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        starts = len(text) - CONTEXT
        self._starts = range(0, starts, -(-starts // _MOST_ROWS))

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Tensor:
        start = self._starts[index]
        return self._bytes[start : start + CONTEXT + 1].long()

    def sample(self) -> Tensor:
        """The same few batches every time, to measure the loss on."""
        indices = torch.linspace(0, len(self) - 1, 8 * BATCH_SIZE).long().tolist()
        return torch.stack([self[index] for index in indices]).unflatten(0, (-1, BATCH_SIZE))
