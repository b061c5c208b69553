"""A loader's place in its data as tensors and plain values, and whether a saved one fits."""

from collections.abc import Mapping
from typing import Any

from halfstep._data.generators import Generators
from halfstep._data.parts import LoaderParts, length_of
from halfstep._data.passes import Bookmark, Pass, Round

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


def describe_pass(current: Pass) -> dict[str, Any]:
    randomness, latest = current.randomness, current.round
    encode = randomness.generators.encode
    # After the last round the source has been read to its end, so the present is the bookmark.
    bookmark = Bookmark(None, randomness.private) if latest.last else latest.bookmark
    return {
        "position": latest.position,
        "last": latest.last,
        "split": current.split,
        "given_epochs": list(current.given_epochs),
        "fingerprint": current.fingerprint,
        "starts": [encode(start) for start in randomness.starts],
        "bookmark": bookmark
        and {
            "dataset": bookmark.dataset,
            "following": bookmark.sign(),
            "forked": encode(randomness.forked),
            "private": encode(bookmark.private),
        },
        "drawn": None
        if bookmark
        else {"forked": encode(randomness.forked), "private": encode(randomness.private)},
        "start_state": current.start_state,
        "with_gradients": current.with_gradients,
    }


def resume_pass(current: Pass, saved: Mapping[str, Any], setup: Mapping[str, Any]) -> None:
    """Put a new pass where the saved one was."""
    parts, randomness = current.parts, current.randomness
    decode = randomness.generators.decode
    randomness.starts = [decode(start) for start in saved["starts"]]
    current.given_epochs = saved["given_epochs"]
    current.resumed, current.start_state = True, saved.get("start_state")
    position, same_batches = saved["position"], setup["batch_size"] == parts.batch_size
    if not same_batches:
        position = position * setup["batch_size"] // parts.batch_size
    elif setup["world_size"] == parts.world_size or not (saved["split"] or current.split):
        current.split = saved["split"]
        # Format 1 held rank 0's for every stream, and 0 for a batch of the user's own class.
        if "start_state" in saved or not (parts.streams and current.split):
            current.fingerprint = saved["fingerprint"] or None
    current.round = Round(position, [], saved["last"])
    if drawn := saved["bookmark"] or saved.get("drawn"):
        randomness.resume(decode(drawn["forked"]), decode(drawn["private"]))
    if bookmark := saved["bookmark"]:
        expected = bookmark.get("following")
        expected = expected if same_batches or expected is None else [0, 0]
        current.round.bookmark = Bookmark(bookmark["dataset"], randomness.private, None, expected)


def check_pass(
    saved: Mapping[str, Any], setup: Mapping[str, Any], parts: LoaderParts, generators: Generators
) -> list[str]:
    """Raise if the epoch in progress cannot go on here, and list how it would differ."""
    if missing := _PASS_KEYS - set(saved):
        raise KeyError(*missing)
    drawn = saved["bookmark"] or saved.get("drawn")
    if any(len(start) != len(generators) for start in saved["starts"]):
        raise Misfit(
            "The loader was saved in the middle of an epoch, with other random generators. "
            "Pass `generator=` to the loader and its sampler as the saved run did."
        )
    for states in (*saved["starts"], *(drawn[k] for k in ("forked", "private") if drawn)):
        generators.decode(states)
    if not isinstance(saved["position"], int) or saved["position"] < 0:
        raise TypeError(f"the position is {saved['position']!r}")
    now, setup = describe_setup(parts), {"own_share": False, **setup}
    changed = {key for key in now if setup[key] != now[key]}
    fatal = changed & {"samples", "streams", "stateful"}
    if "batch_size" in changed and not (setup["batch_size"] and now["batch_size"]):
        fatal.add("batch_size")
    own_share = setup["own_share"] or now["own_share"]
    if "world_size" in changed and (own_share or (saved["split"] and parts.streams)):
        fatal.add("world_size")
    if "own_share" in changed and saved["split"] != parts.splits:
        fatal.add("own_share")
    if fatal and not saved["last"]:
        differences = ", ".join(
            f"split=False was {'added' if now[key] else 'removed'}"
            if key == "own_share"
            else f"{key} was {setup[key]} and is {now[key]}"
            for key in sorted(fatal)
        )
        raise Misfit(
            f"The loader was saved in the middle of an epoch, which cannot go on: {differences}. "
            "Resume with the loader as it was, or prepare this one after loading."
        )
    notes = []
    if "batch_size" in changed:
        notes.append("The batch size changed, so the epoch goes on from the nearest whole batch.")
    if "world_size" in changed and (saved["split"] or parts.splits):
        notes.append("Your sampler splits the data anew, so up to one round of it may repeat.")
    if "workers" in changed and parts.streams:
        notes.append("The number of workers changed, which may reorder this epoch's stream.")
    elif bool(setup["workers"]) != bool(now["workers"]):
        notes.append("Workers were added or removed, so random augmentation will differ.")
    if now["workers"] and not parts.loader.in_order:
        notes.append(
            "With in_order=False, a few batches around the saved one may repeat or be lost."
        )
    return [] if saved["last"] else notes


class Misfit(ValueError):
    """A well-formed state that belongs to another loader."""
