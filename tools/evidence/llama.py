"""A Llama with random weights, in plain torch. At full size it has Llama 3 8B's layers."""

from typing import NamedTuple

from torch import Tensor, nn

from halfstep.testing._models import LlamaBlock, RmsNorm
from tools.evidence.plan import Size


class Output(NamedTuple):
    loss: Tensor


class Llama(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        head = min(128, size.width // 4)
        self.blocks = nn.Sequential(
            *(
                LlamaBlock(size.width, size.hidden, head, 4, size.batch[1])
                for _ in range(size.layers)
            )
        )
        self.norm = RmsNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids: Tensor, labels: Tensor) -> Output:
        logits = self.head(self.norm(self.blocks(self.embedding(input_ids))))
        return Output(nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten()))
