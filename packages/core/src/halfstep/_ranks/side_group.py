"""A gloo group beside an accelerator's, for what the ranks' hosts tell each other.

Through the accelerator's transport, each such message would wait for all the work in its queue.
"""

import logging
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from halfstep._ranks.meetings import Meeting, default_store, group_timeout

_TRIAL = timedelta(seconds=60)

opened: "weakref.WeakKeyDictionary[object, Any]" = weakref.WeakKeyDictionary()
"""By default group. None if gloo cannot join its ranks."""


def side_group(device: torch.device, timeout: float | None) -> Any:
    """The default group's, or None. The first call opens it, so all ranks make that together."""
    if dist.group.WORLD not in opened:
        opened[dist.group.WORLD] = _open(group_timeout(device, timeout))
    return opened[dist.group.WORLD]


def _open(patience: timedelta) -> Any:
    if not dist.is_gloo_available() or (store := default_store()) is None:
        return None
    meeting = Meeting(store, dist.get_rank(), dist.get_world_size(), "all_gather", patience)
    # gloo finds its network by the host's name. Where that fails on one rank, the others wait.
    trial = None
    try:
        trial = dist.new_group(backend="gloo", timeout=_TRIAL)
    except RuntimeError as error:
        meeting.store.set("failure", str(error))
    meeting.call_roll("tried", patience + _TRIAL)
    if trial is not None:  # torch 2.8 could not give it a longer timeout
        dist.destroy_process_group(trial)
    if meeting.store.check(["failure"]):
        logging.getLogger("halfstep").warning(
            "gloo cannot join the ranks, so gathers, reductions and loaders will wait for the "
            "device. Set GLOO_SOCKET_IFNAME to the network interface that joins the hosts. %s",
            meeting.store.get("failure").decode(),
        )
        return None
    return dist.new_group(backend="gloo", timeout=patience)
