"""Turns the transport's errors, which name a socket, into errors that name the operation."""

import contextlib
import re
from collections.abc import Iterator

import torch.distributed as dist

from halfstep._errors import HalfstepError

_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
# gloo raises plain RuntimeErrors, which only their text tells from a model's own.
_TRANSPORT = re.compile(
    r"gloo[/\\]transport|Connection (closed|reset) by peer|Timed out waiting|connectFullMesh"
)
# An accelerator's transport raises one class for everything, such as two ranks on one device.
_REMOTE = re.compile(r"remote process|application crash on rank|timed out|timeout", re.IGNORECASE)


class PeerError(HalfstepError):
    """This rank failed only because another one did, or never came."""


def is_peer_fault(error: BaseException) -> bool:
    if isinstance(error, dist.DistBackendError):
        return bool(_REMOTE.search(str(error)) or _TRANSPORT.search(str(error)))
    if isinstance(error, (PeerError, dist.DistError)):
        return "failed to listen" not in str(error)  # on a port that is taken
    return isinstance(error, RuntimeError) and bool(_TRANSPORT.search(str(error)))


def explain(operation: str, timeout: float | None, error: BaseException) -> PeerError:
    limit = "the default timeout" if timeout is None else f"the timeout of {timeout:g} s"
    if _TIMED_OUT.search(str(error)):
        return PeerError(
            f"Not every rank reached {operation} within {limit}. All ranks must make the same "
            "calls in the same order. If one is only slow, pass Runtime(timeout=seconds)."
        )
    return PeerError(
        f"Lost contact with another rank during {operation}. That rank failed, was killed, "
        f"ended early or ran past {limit}, which Runtime(timeout=seconds) sets. Look for its error."
    )


@contextlib.contextmanager
def waiting(operation: str, timeout: float | None) -> Iterator[None]:
    """Explain a timeout or a lost peer in the block. All other errors pass as they are."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, PeerError) or not is_peer_fault(error):
            raise
        raise explain(operation, timeout, error) from error
