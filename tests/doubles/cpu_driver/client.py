"""Sends tensors to the driver, in the form that driver.cpp reads."""

import itertools
import math

import torch

from torch_metalq._formats import CODEBOOK_NAMES, codebook
from torch_metalq._ops.cache import READ_BLOCK

from .cases import DTYPES, NO_NORM, raw_bytes


def matrix_fields(packed, width, row_gap=0):
    spaced = torch.nn.functional.pad(packed, (0, row_gap), value=0xFF)
    without_last_gap = raw_bytes(spaced)[: spaced.numel() - row_gap]
    return without_last_gap, *spaced.shape[-2:], width


def stack_fields(packed, format, width):
    return format.name, *matrix_fields(packed, width), packed[0].numel()


def rows_fields(view):
    """The memory from a view's first value to its last, and where its rows lie in that."""
    span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    layout = (torch.tensor(numbers[:-1]) for numbers in (view.shape, view.stride()))
    return view.as_strided((span,), (1,)), *layout, view.dim() - 1


def cache_fields(cache):
    return (
        *(*cache.scales.shape[:3], cache.rotation.shape[-1]),
        *itertools.chain(*((codes, codes.shape[-1]) for codes in cache[:2])),
        *(cache.scales, int(cache.length), cache.rotation, cache.centroids),
        *(cache.centroids.dim() - 1, cache.key_mean, cache.key_gain),
    )


class Driver:
    device = "cpu"

    def __init__(self, process):
        self.process = process
        tables = [(name.encode(), codebook(name)) for name in CODEBOOK_NAMES]
        self._send(len(tables), *itertools.chain(*tables))

    def linear(self, x, weight, bias=None, threads=1, row_gap=0):
        return self.fused(x, [(weight, bias)], threads=threads, row_gap=row_gap)

    def fused(self, x, parts, norm=NO_NORM, gate="", residual=None, scale=1, threads=1, row_gap=0):
        fields = [len(x), x, *norm, gate or "none", residual, scale, len(parts)]
        for weight, bias in parts:
            fields += [weight.format, *matrix_fields(weight.packed, x.shape[1], row_gap), bias]
        rows = sum(len(weight.packed) for weight, _ in parts) // (2 if gate else 1)
        return self._request("linear", (len(x), rows), x.dtype, threads, *fields)

    def dequantize(self, weight, dtype, ids=None, threads=1, row_gap=0):
        count, width = len(weight.packed if ids is None else ids), weight.values.shape[1]
        fields = (weight.format, *matrix_fields(weight.packed, width, row_gap), ids, count)
        return self._request("dequantize", (count, width), dtype, threads, *fields)

    def moe(self, x, ids, weights, experts, threads):
        gate_up, gate_up_format, down, down_format, activation = experts
        fields = (
            *(ids, *ids.shape, len(down)),
            *stack_fields(gate_up, gate_up_format, x.shape[1]),
            *stack_fields(down, down_format, gate_up.shape[1] // 2),
            *(activation, x, weights),
        )
        return self._request("moe", x.shape, x.dtype, threads, *fields)

    def rms_norm(self, x, norm, threads=1):
        fields = (*rows_fields(x), x.shape[-1], *norm)
        return self._request("rms_norm", x.shape, x.dtype, threads, *fields)

    def rotary(self, x, cos, sin, threads=1):
        fields = (*rows_fields(x), *rows_fields(cos), *rows_fields(sin), x.shape[-1], cos.shape[-1])
        return self._request("rotary", x.shape, x.dtype, threads, *fields)

    def run(self, op, *arguments):
        """As a target of the cache's suite."""
        return getattr(self, op.removeprefix("_"))(*arguments)

    def kv_append(self, cache, keys, values, keep):
        fields = (*cache_fields(cache), *rows_fields(keys), *rows_fields(values), keep)
        self._send("kv_append", DTYPES.index(keys.dtype), 3, 0, *fields)
        for stored in cache[:3]:
            stored.copy_(self._receive(stored.shape, stored.dtype))
        return cache.length + keys.shape[2]

    def kv_attention(self, cache, queries, sinks, scoring, threads=2):
        fields = (*cache_fields(cache), *rows_fields(queries), sinks, *scoring)
        shape = queries.transpose(1, 2).shape
        return self._request("kv_attention", shape, queries.dtype, threads, *fields)

    def float_attention(self, call, threads=2):
        caches, (batch, heads, tokens, _) = (call.key_cache, call.value_cache), call.queries.shape
        fields = [*call.key_cache.shape[1:], call.value_cache.shape[3], *rows_fields(call.queries)]
        fields += [*caches, int(call.length), call.keep, call.keep.shape[1]]
        fields += [call.scale, call.window, call.softcap, call.sinks]
        for x in (call.keys, call.values):
            fields += (None, None, None, 0) if x is None else rows_fields(x)
        sequences, _, turned = (1, 1, 0) if call.cos is None else call.cos.shape
        fields += [call.cos, call.sin, turned, tokens * turned if sequences > 1 else 0]
        for weight in (call.query_norm, call.key_norm, call.value_norm):
            fields += [weight, call.norm_eps, int(call.norm_one_plus)]
        shape = (batch, tokens, heads, call.value_cache.shape[3])
        result = self._request("float_attention", shape, call.queries.dtype, threads, *fields)
        for cache in caches:
            cache.copy_(self._receive(cache.shape, cache.dtype))
        return result

    def latent_attention(self, call, threads=2):
        sizes, caches = call.sizes, (call.latent_cache, call.rotary_cache)
        fields = [field for x in call.arguments[:4] for field in rows_fields(x)]
        fields += [*caches, caches[0].shape[2], sizes.key, sizes.rotary, sizes.value]
        fields += [int(call.length), call.keep, call.keep.shape[1], call.format]
        fields += [*matrix_fields(call.packed, sizes.latent), call.scale]
        fields += [call.norm_weight, call.norm_eps, int(call.norm_one_plus)]
        fields += [None if x is None else x.float().contiguous() for x in (call.cos, call.sin)]
        shape, dtype = call.check().shape, call.queries.dtype
        result = self._request("latent", shape, dtype, threads, *fields, int(call.parts_pairs))
        for cache in caches:
            cache.copy_(self._receive(cache.shape, cache.dtype))
        return result

    def kv_read(self, rows, centroids):
        size = rows.shape[1] * (1 if centroids is None else 2)
        shape = (-(-len(rows) // READ_BLOCK), size)
        return self._request("kv_read", shape, torch.float32, 2, rows, centroids, len(rows), size)

    def choose(self, logits, chosen, ends, padding, noise, sampling):
        fields = (chosen, rows_fields(logits)[0], *logits.shape, logits.stride(0))
        fields += (ends, 0 if ends is None else len(ends), padding, noise, *sampling)
        self._send("choose", DTYPES.index(logits.dtype), 2, 0, *fields)
        chosen.copy_(self._receive(chosen.shape, chosen.dtype))

    def _send(self, *fields):
        for field in fields:
            if isinstance(field, str | int | float):
                self.process.stdin.write(f"{field}\n".encode())
            else:
                buffer = field if isinstance(field, bytes) else raw_bytes(field)
                self.process.stdin.write(b"%d\n" % len(buffer) + buffer)
        self.process.stdin.flush()

    def _request(self, op, shape, dtype, threads, *fields):
        self._send(op, DTYPES.index(dtype), threads, math.prod(shape), *fields)
        return self._receive(shape, dtype)

    def _receive(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype)
        reply = self.process.stdout.read(size)
        assert len(reply) == size, f"the driver ended with status {self.process.wait()}"
        return torch.frombuffer(bytearray(reply), dtype=dtype).view(shape)
