"""CUDA graphs on the pretend GPU, behind the names that `torch.cuda` has for them.

It enforces their rules. While a graph records, nothing takes effect, the generator stands still,
the host may not wait, and transformers can tell. A replay runs no Python, and uses the addresses
and numbers of the recording. It spoils all other memory in its pool.
"""

import contextlib
import functools
from unittest import mock

import pretend_gpu
import torch
from pretend_gpu import _module, _queue
from torch.utils._pytree import tree_leaves


class Graph:
    def __init__(self):
        self._operations, self._memory, self._earlier = [], set(), {}

    def add(self, op, args, kwargs):
        """It runs, to find the result's shape, and `recording` takes the effect back."""
        for storage in _storages((args, kwargs)):
            if storage.data_ptr() not in self._memory:
                self._memory.add(storage.data_ptr())
                self._earlier[storage] = storage.clone()
        result = op(*args, **kwargs)
        for storage in _storages(result):
            if storage.data_ptr() not in self._memory:
                self._memory.add(storage.data_ptr())
                self._pool.append(storage)
        self._operations.append((op, args, kwargs, result))
        return result

    @contextlib.contextmanager
    def recording(self, pool, stream, capture_error_mode):
        assert _queue.capture is None, "only one graph can record at a time"
        assert stream.has_run, "libraries must have set this stream up before it records"
        _queue.block("synchronize")
        self._pool, generator, _queue.capture = pool, _module.get_rng_state(), self
        try:
            yield
        finally:
            _queue.capture = None
            _module.set_rng_state(generator)
            for storage, values in self._earlier.items():
                storage.copy_(values)

    def replay(self):
        _queue.add("graph")
        for storage in self._pool:
            if storage not in self._earlier:
                storage.fill_(255)  # a NaN in every floating-point type
        with torch.no_grad():
            for op, args, kwargs, recorded in self._operations:
                result = pretend_gpu._execute(op, args, kwargs)
                for old, new in zip(_tensors(recorded), _tensors(result), strict=True):
                    if old is not new:
                        old.copy_(new)


class Stream:
    has_run = False

    def wait_stream(self, other):
        pass

    @contextlib.contextmanager
    def current(self):
        self.has_run = True
        yield


class RecordingBackend(pretend_gpu.PretendBackend):
    def graph_recorder(self):
        from halfstep_cuda._graphs import CudaRecorder

        return CudaRecorder(self.device, self._stream)

    @functools.cached_property
    def _stream(self):
        return Stream()


def as_cuda():
    """A context, or a decorator, under which `torch.cuda` records on the pretend GPU."""
    return mock.patch.multiple(
        torch.cuda,
        CUDAGraph=Graph,
        graph=Graph.recording,
        graph_pool_handle=list,
        is_current_stream_capturing=lambda: _queue.capture is not None,
        current_stream=lambda device: Stream(),
        stream=Stream.current,
        get_rng_state=_module.get_rng_state,
        set_rng_state=_module.set_rng_state,
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=lambda mode: None,
    )


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _storages(tree):
    return [tensor.untyped_storage() for tensor in _tensors(tree) if tensor.numel()]
