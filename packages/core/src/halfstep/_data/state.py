"""A loader's place in its data as tensors and plain values, and whether a saved one fits."""

from collections.abc import Mapping
from typing import Any

import torch

from halfstep._data.generators import Generators
from halfstep._data.migration import completed
from halfstep._data.parts import LoaderParts, is_distributed, length_of
from halfstep._data.passes import Pass, Round
from halfstep._data.streams import Bookmark

_PASS_KEYS = {"position", "last", "split", "given_epochs", "fingerprint", "starts", "bookmark"}


def describe_setup(parts: LoaderParts) -> dict[str, Any]:
    """What gives a position its meaning."""
    return {
        # A stream that shards itself may count only its own part.
        "samples": None if parts.iterable else length_of(parts.loader.dataset),
        "batch_size": parts.batch_size,
        "streams": parts.streams,
        "stateful": parts.stateful,
        "workers": parts.loader.num_workers,
        "world_size": parts.world_size,
        "own_share": parts.split is False,
    }


def describe_pass(current: Pass, done: Round) -> dict[str, Any]:
    dealer = current.dealer
    randomness, encode = dealer.randomness, dealer.randomness.generators.encode
    # After the last round the source has been read to its end, so the present is the bookmark.
    bookmark = Bookmark(None, randomness.private) if done.last else done.bookmark
    forked = encode(randomness.forked)
    return {
        "position": done.position,
        "offset": dealer.offset,
        "last": done.last,
        "split": dealer.split,
        "given_epochs": list(dealer.given_epochs),
        "fingerprint": dealer.fingerprint,
        "starts": [encode(start) for start in randomness.starts],
        "bookmark": bookmark
        and {
            "dataset": bookmark.dataset,
            "following": bookmark.sign(),
            "forked": forked,
            "private": encode(bookmark.private),
        },
        "drawn": None if bookmark else {"forked": forked, "private": encode(randomness.private)},
        "start_state": dealer.start_state,
        "with_gradients": current.with_gradients,
    }


def resume_pass(current: Pass, saved: Mapping[str, Any], setup: Mapping[str, Any]) -> None:
    """Put a new pass where the saved one was."""
    dealer = current.dealer
    parts, randomness = dealer.parts, dealer.randomness
    decode = randomness.generators.decode
    randomness.starts = [decode(start) for start in saved["starts"]]
    dealer.given_epochs, dealer.start_state = saved["given_epochs"], saved["start_state"]
    current.resumed = dealer.resumed = True
    position, dealer.offset = _converted(saved, setup, parts)
    same_batches = setup["batch_size"] == parts.batch_size
    same_ranks = setup["world_size"] == parts.world_size
    if same_batches and (same_ranks or not (saved["split"] or dealer.split)):
        dealer.split, dealer.fingerprint = saved["split"], saved["fingerprint"]
    current.round = Round(position, [], saved["last"])
    if drawn := saved["bookmark"] or saved["drawn"]:
        randomness.resume(decode(drawn["forked"]), decode(drawn["private"]))
    if bookmark := saved["bookmark"]:
        expected = bookmark["following"]
        expected = expected if same_batches or expected is None else [0, 0]
        current.round.bookmark = Bookmark(bookmark["dataset"], randomness.private, None, expected)


def _converted(
    saved: Mapping[str, Any], setup: Mapping[str, Any], parts: LoaderParts
) -> tuple[int, int]:
    """The position in this loader's batches, and the samples that are done beyond those."""
    position, offset, ranks = saved["position"], saved["offset"], parts.world_size
    before, now = setup["batch_size"] or 1, parts.batch_size or 1
    if parts.deals_singly:  # The offset counts all ranks' samples, and else one rank's.
        rounds, offset = divmod(offset + position * before, now * ranks)
        return rounds * ranks, offset
    width = ranks if parts.splits else 1
    batches, offset = divmod(offset + position // width * before, now)
    return batches * width, offset


def check(
    state: Mapping[str, Any], parts: LoaderParts, generators: Generators, own: Generators
) -> list[str]:
    """Raise ValueError if `state` cannot be loaded. Else say which random numbers would differ."""
    try:
        state = completed(state)
        counts = [state["epoch"], state["passes"], state["early_looks"]]
        counts += map(abs, state["counters"].values())
        saved, notes = state["pass"], []
        counts += [saved["position"], saved["offset"]] if saved else []
        if not all(type(count) is int and count >= 0 for count in counts):
            raise TypeError(f"{counts} are not all counts")
        if state["worker_seed"] is not None:
            torch.Generator().set_state(state["worker_seed"])
        if len(state["generators"]) == len(own):
            own.decode(state["generators"])
        else:
            notes.append("The loader's random generators changed, so what they draw will differ.")
        if state["dataset"] is not None and not parts.stateful:
            notes.append("The dataset's own state is not loaded: that needs num_workers=0.")
        if saved:
            _check_pass(saved, state["setup"], parts, generators)
            if bool(state["setup"]["workers"]) != bool(parts.loader.num_workers):
                notes.append("Workers were added or removed, so random augmentation will differ.")
    except _Misfit:
        raise
    except Exception as error:
        raise ValueError(f"This is not the state of a prepared loader: {error!r}") from error
    return notes


def _check_pass(
    saved: Mapping[str, Any], setup: Mapping[str, Any], parts: LoaderParts, generators: Generators
) -> None:
    """Raise if the epoch in progress cannot go on here with each sample once."""
    if missing := _PASS_KEYS - set(saved):
        raise KeyError(*missing)
    drawn = saved["bookmark"] or saved["drawn"]
    if any(len(start) != len(generators) for start in saved["starts"]):
        raise _Misfit(
            "The loader was saved in the middle of an epoch, with other random generators. "
            "Pass `generator=` to the loader and its sampler as the saved run did."
        )
    for states in (*saved["starts"], *(drawn[k] for k in ("forked", "private") if drawn)):
        generators.decode(states)
    now = describe_setup(parts)
    one_order = max(setup["workers"], now["workers"]) <= 1
    sized = bool(setup["batch_size"] and now["batch_size"])
    whole_batches = parts.iterable and one_order and not _converted(saved, setup, parts)[1]
    # A DistributedSampler has one order for any number of ranks, and for one it splits nothing.
    own_split = saved["split"] or parts.splits
    any_ranks = is_distributed(parts.samplers[-1])
    harmless = {
        "batch_size": sized and (parts.batches_plainly or whole_batches),
        "world_size": not (own_split or setup["own_share"] or now["own_share"])
        or (any_ranks and not parts.streams),
        "own_share": saved["split"] == parts.splits,
        "workers": one_order or not parts.streams,
    }
    fatal = [key for key in now if setup[key] != now[key] and not harmless.get(key)]
    if fatal and not saved["last"]:
        differences = ", ".join(
            f"split=False was {'added' if now[key] else 'removed'}"
            if key == "own_share"
            else f"{key} was {setup[key]} and is {now[key]}"
            for key in sorted(fatal)
        )
        raise _Misfit(
            f"The loader was saved in the middle of an epoch, which cannot go on: {differences}. "
            "Resume with the loader as it was, or prepare this one after loading."
        )


class _Misfit(ValueError):
    """A well-formed state that belongs to another loader."""
