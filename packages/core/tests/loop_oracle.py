"""Plain fp32 PyTorch, which is told where each window ends and takes it as one weighted batch."""

from typing import NamedTuple

import torch
from loop_script import OPTIMIZERS, SCALER, Net, loss_of, make_scheduler, other_data
from torch import nn


class Term(NamedTuple):
    loss: torch.Tensor
    weight: int
    spoiled: str | None


class Oracle:
    def __init__(self, setup):
        self.setup = setup
        self.model = Net()
        self.model.trunk.requires_grad_(not setup.starts_frozen)
        self.optimizer = OPTIMIZERS[setup.optimizer](self.model.parameters())
        self.scheduler = make_scheduler(self.optimizer)
        self.second_batch = [tensor[0] for tensor in other_data(1)]
        self.terms, self.micro_batches = [], 0
        self.updates = self.ticked_at = self.overflows = self.clean_updates = 0
        self.scale = SCALER["init_scale"] if setup.precision == "fp16" else 1
        self.last_step = {"status": "accumulating"}

    def add(self, batches, micro, backwards, second_fillers):
        """One micro-batch. `batches` holds a batch for each rank that has no filler."""
        self.micro_batches += 1
        for rank, batch in enumerate(batches):
            share = micro.share(rank)
            weight = 1 if share.weight is None else share.weight
            # The host cannot see that a weight on the device is 0, so its gradients are zeros.
            if weight or (share.as_tensor and self.setup.late):
                loss = sum(
                    loss_of(
                        self.model,
                        self.setup,
                        batch,
                        self.second_batch,
                        uses_branch,
                        not second_fillers[rank],
                    )
                    for uses_branch in [share.uses_branch] + [False] * (backwards - 1)
                )
                self.terms.append(Term(loss, weight, share.spoiler if weight else None))

    def close(self, clipped):
        total, loss = self._backward()
        self.last_step = {"status": "skipped", "weight": total}
        if self.spoiled:
            self.overflows += 1
            if not any(term.spoiled == "nan" for term in self.terms):
                self._move_scale(overflowed=True)
        elif total:
            if clipped:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.setup.max_norm)
            self.optimizer.step()
            if self.setup.scheduled == "step":
                self.scheduler.step()
            self.updates += 1
            self.last_step |= {"status": "applied", "loss": loss}
            self._move_scale(overflowed=False)
        self._reopen()

    def end_epoch(self):
        if self.setup.scheduled == "epoch" and self.updates != self.ticked_at:
            self.scheduler.step()
            self.ticked_at = self.updates

    def discard(self):
        self._backward()  # With set_to_none=False, the gradients that it makes stay as zeros.
        self._reopen()

    @property
    def spoiled(self):
        return any(term.spoiled for term in self.terms)

    def looks(self):
        """What the loop should see. A name is absent where nothing is promised."""
        return self.last_step | {
            "skipped": self.last_step["status"] == "skipped",
            "updates": self.updates,
            "lr": self.optimizer.param_groups[0]["lr"],
            "ticks": self.scheduler.last_epoch,
            "scale": self.scale,
        }

    def _backward(self):
        total = sum(term.weight for term in self.terms)
        if not self.terms:
            return total, None
        loss = sum(term.loss * (term.weight / (total or 1)) for term in self.terms)
        loss.backward()
        return total, loss.item()

    def _reopen(self):
        self.optimizer.zero_grad(self.setup.set_to_none)
        self.terms, self.micro_batches = [], 0

    def _move_scale(self, overflowed):
        if self.setup.precision != "fp16":
            return
        self.clean_updates = 0 if overflowed else self.clean_updates + 1
        if overflowed:
            self.scale = max(self.scale / 2, 1)
        elif self.clean_updates == SCALER["growth_interval"]:
            self.scale, self.clean_updates = min(self.scale * 2, SCALER["max_scale"]), 0
