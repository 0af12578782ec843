"""Stand-ins for the GPU, under which Megatron's own code runs on the CPU. Only forked ranks install them."""

import contextlib
import types
from unittest.mock import MagicMock

import torch
from megatron.core import utils
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer.dot_product_attention import DotProductAttention


class _DeviceIndex(int):
    """What `torch.cuda.current_device` returns."""


def _on_cpu(value):
    names_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if names_gpu or isinstance(value, _DeviceIndex) else value


class _EverythingOnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        return func(*map(_on_cpu, args), **{name: _on_cpu(value) for name, value in (kwargs or {}).items()})


def attention(self, query, key, value, attention_mask, *, packed_seq_params=None, **_):
    """As Transformer Engine's: causal within each row or, given boundaries, within each segment."""

    def causal(*tensors):  # each is [tokens, rows, heads, channels]
        heads_first = [tensor.permute(1, 2, 0, 3) for tensor in tensors]
        mixed = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, is_causal=True, enable_gqa=True
        )
        return mixed.permute(2, 0, 1, 3).flatten(2)

    if packed_seq_params is None:
        return causal(query, key, value)
    bounds = packed_seq_params.cu_seqlens_q_padded
    bounds = packed_seq_params.cu_seqlens_q if bounds is None else bounds
    sizes = bounds.diff().tolist()
    assert query.ndim == 3 and bounds.dtype == torch.int32
    assert min(sizes) > 0 and max(sizes) <= packed_seq_params.max_seqlen_q
    segments = zip(*(tensor[:, None].split(sizes) for tensor in (query, key, value)), strict=True)
    return torch.cat([causal(*segment) for segment in segments])


def _context_parallel_indices(bounds, total, size, rank):
    """As Transformer Engine's kernel: of each segment's 2 · size chunks, the rank-th from either end."""
    indices = []
    for start, end in zip(bounds.tolist(), bounds[1:].tolist(), strict=False):
        chunk = (end - start) // (2 * size)
        for number in (rank, 2 * size - 1 - rank):
            indices += range(start + number * chunk, start + (number + 1) * chunk)
    return torch.tensor(indices)


def install():
    _EverythingOnCpu().__enter__()
    cuda = torch.cuda
    cuda.current_device = lambda: _DeviceIndex(0)
    cuda.synchronize = cuda.set_rng_state = cuda.nvtx.range_push = cuda.nvtx.range_pop = lambda *_, **__: None
    cuda.Stream, cuda.current_stream = MagicMock, MagicMock()
    cuda.stream = CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    cuda.is_current_stream_capturing = lambda: False
    cuda.get_device_properties = lambda *_: MagicMock(major=9)
    cuda.get_rng_state = lambda *_: torch.get_rng_state()
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    DotProductAttention.forward = attention
    utils.tex = types.SimpleNamespace(thd_get_partitioned_indices=_context_parallel_indices)
