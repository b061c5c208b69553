"""The frozen base that a checkpoint may leave out: which parameters it has, and their fingerprints.

A parameter is left out only if it still has the values that the program gave it, since only those
will be there again when the program resumes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from halfstep._checkpoint import fingerprints
from halfstep._checkpoint.all_ranks import AllRanks
from halfstep._checkpoint.subclasses import is_wrapper
from halfstep._shards import grid_of, is_sharded, plain_part
from halfstep._text import some

ModelKey = tuple[int, str]
"""A model's index, and a key of its state dict."""
Terms = dict[ModelKey, int]
"""One rank's part of each parameter's fingerprint."""


class FrozenBase:
    def __init__(self, lazy: bool) -> None:
        self._lazy = lazy
        self._checksums: Any = WeakTensorKeyDictionary()
        self._terms: Any = WeakTensorKeyDictionary()

    def note(self, parameters: Iterable[Tensor], again: bool = False) -> None:
        """Take these values as the program's own. Only `again` replaces earlier ones."""
        for parameter in parameters:
            if self._lazy and parameter.requires_grad:  # not worth a copy to the host
                self._checksums[parameter] = None
            elif again or parameter not in self._checksums:
                self._checksums[parameter] = fingerprints.checksum(parameter, self._lazy)
                self._terms.pop(parameter, None)

    def require(
        self,
        ranks: AllRanks,
        failure: str,
        parameters: Mapping[ModelKey, Tensor],
        saved: Mapping[ModelKey, Any],
    ) -> None:
        """Raise on all ranks unless the parameters have the values that a checkpoint left out."""
        if saved:
            live = {place: p for place, p in parameters.items() if place in saved}
            terms = ranks.everywhere(failure, self._fresh_terms, live)
            ranks.everywhere(failure, _check, saved, records(live, ranks.gather(terms), ranks.rank))

    def _fresh_terms(self, parameters: Mapping[ModelKey, Tensor]) -> Terms:
        found = {p: fingerprints.term(p, self._lazy) for p in set(parameters.values())}
        return {place: found[p] for place, p in parameters.items()}

    def unchanged_terms(self, frozen: Mapping[ModelKey, Tensor]) -> Terms:
        """Of those that are as they were noted. Each is hashed only once."""
        for parameter in dict.fromkeys(frozen.values()):
            noted = self._checksums.get(parameter)
            now = None if noted is None else fingerprints.checksum(parameter, self._lazy)
            if now is None or not torch.equal(now.cpu(), noted.cpu()):
                self._terms.pop(parameter, None)
            elif parameter not in self._terms:
                self._terms[parameter] = fingerprints.term(parameter, self._lazy)
        return {place: self._terms[p] for place, p in frozen.items() if p in self._terms}


def parameters_of(models: Sequence[nn.Module]) -> dict[ModelKey, Tensor]:
    return {
        (index, key): value
        for index, model in enumerate(models)
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, nn.Parameter)
    }


def candidates(models: Sequence[nn.Module]) -> dict[ModelKey, Tensor]:
    """The frozen parameters. Only its class could tell where a sharded subclass's values lie."""
    return {
        place: p
        for place, p in parameters_of(models).items()
        if not p.requires_grad and not (is_sharded(p) and is_wrapper(plain_part(p)))
    }


def records(
    parameters: Mapping[ModelKey, Tensor], terms: Sequence[Terms], rank: int
) -> dict[ModelKey, dict[str, Any]]:
    """What a checkpoint says in place of each parameter that every rank has a term for."""
    found = {}
    for place, p in parameters.items():
        if all(place in each for each in terms):
            holders = grid_of(p).ranks if is_sharded(p) else [rank]
            total = sum(terms[holder][place] for holder in holders) % 2**64
            found[place] = {"shape": [*p.shape], "dtype": p.dtype, "fingerprint": f"{total:016x}"}
    return found


def _check(saved: Mapping[ModelKey, Any], live: Mapping[ModelKey, Any]) -> None:
    differences = []
    for place, there in saved.items():
        name, here = f"{place[1]} of model {place[0]}", live.get(place)
        if here is None:
            differences.append(f"{name} is no parameter here")
        elif there["shape"] != here["shape"]:
            differences.append(f"{name} is {there['shape']} there and {here['shape']} here")
        elif there["fingerprint"] != here["fingerprint"]:
            dtypes = f" ({there['dtype']} there, {here['dtype']} here)"
            differences.append(
                f"{name} has other values" + dtypes * (there["dtype"] != here["dtype"])
            )
    if differences:
        raise ValueError(
            f"It was saved with frozen=False, on another frozen base: {some(differences, 5)}. "
            "Load the base that the saved run had, in the same dtype, before this call."
        )
