"""Records CUDA graphs for `Runtime(graphs=True)`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


class CudaRecorder:
    """Its graphs share one pool of memory."""

    def __init__(self, device: torch.device, stream: torch.cuda.Stream) -> None:
        self._device, self._stream = device, stream
        self._pool = torch.cuda.graph_pool_handle()
        # torch refuses a pool once all its graphs are gone, as those of a failed recording may be.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """On the stream that will record, for which cuBLAS and cuDNN then have their workspaces."""
        current = torch.cuda.current_stream(self._device)
        generator = torch.cuda.get_rng_state(self._device)
        torch.cuda.empty_cache()  # another stream cannot use the memory that is cached for this one
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)
            torch.cuda.set_rng_state(generator, self._device)

    def record(self, function: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # Other threads, such as a loader's that pins memory, may go on calling CUDA.
        recording = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
            with recording, _refusing_waits():
                result = function()
        return result, graph.replay


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """So that torch raises at the line that waits, before CUDA has spoiled the stream."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
