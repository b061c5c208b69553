"""The demo's training loop."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from halfstep._demo.model import BATCH_SIZE, ByteTransformer
from halfstep._demo.text import Rows
from halfstep._protocols import Backend
from halfstep._runtime.runtime import Runtime

_WARMUP = 20


class Training:
    def __init__(
        self, backend: Backend, text: bytes, steps: int, seed: int = 0, weights: str = "fp32"
    ) -> None:
        self.rt = rt = Runtime(backend, weights=weights, max_grad_norm=1.0)
        self.steps, self.done = steps, 0
        self._rows = Rows(text)
        rt.seed(seed)
        model = ByteTransformer()
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate(step, steps))
        loader = DataLoader(self._rows, BATCH_SIZE, shuffle=True, drop_last=True)
        self.model, self.optimizer, self.scheduler, self.loader = rt.prepare(
            model, optimizer, scheduler, loader
        )
        rt.register("progress", self)

    @property
    def skipped(self) -> int:
        return self.done - self.optimizer.updates

    def run(self) -> Iterator[Tensor]:
        """Train to the last step, yielding each loss."""
        while self.done < self.steps:
            for rows in self.loader:
                loss = self.model(rows)
                self.rt.backward(loss)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
                self.done += 1
                yield loss.detach()
                if self.done == self.steps:
                    return

    @torch.no_grad()
    def measure_loss(self) -> float:
        batches = map(self.rt.backend.transfer, sample := self._rows.sample())
        return sum(self.model(rows).item() for rows in batches) / len(sample)

    def state_dict(self) -> dict[str, int]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.done = state["done"]


def _rate(step: int, steps: int) -> float:
    decay = 0.55 + 0.45 * math.cos(math.pi * min(step / steps, 1))
    return min((step + 1) / _WARMUP, 1) * decay
