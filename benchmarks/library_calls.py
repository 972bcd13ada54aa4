"""The PyTorch call that does each example's job, timed with TF32 off."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from triton.testing import do_bench

from kopt_daemon.core.shape import Shape


def _random(*sizes: int, dtype: Any = torch.float32) -> Any:
    return torch.randn(sizes, device="cuda", dtype=dtype)


def _call(example: str, *sizes: int) -> Callable[[], object]:
    half = partial(_random, dtype=torch.float16)
    match example, sizes:
        case "transpose" | "transpose_tiled", (rows, cols):
            return partial(_random(cols, rows).copy_, _random(rows, cols).t())
        case "sgemm", (m, n, k):
            return partial(_random(m, n).addmm_, _random(m, k), _random(k, n), beta=0.5, alpha=1.5)
        case "hgemm", (m, n, k):
            return partial(torch.mm, half(m, k), half(k, n))
        case "softmax", (rows, cols):
            return partial(torch.softmax, _random(rows, cols), 1)
        case "layernorm", (rows, cols):
            return partial(functional.layer_norm, half(rows, cols), (cols,), half(cols), half(cols))
        case "reduce_sum", (n,):
            return partial(torch.sum, _random(n))
        case "vector_add", (n,):
            return partial(torch.add, half(n), half(n))
        case "histogram", (n,):
            return partial(torch.histc, torch.randint(256, (n,), device="cuda", dtype=torch.uint8), 256, 0, 255)
        case "conv2d", (height, width):
            return partial(functional.conv2d, _random(1, 1, height, width), _random(1, 1, 7, 7), padding=3)
        case "embedding", (tokens, dim, vocab):
            ids = torch.randint(vocab, (tokens,), device="cuda", dtype=torch.int32)
            return partial(functional.embedding, ids, _random(vocab, dim, dtype=torch.bfloat16))
        case "attention", (heads, seq):
            q, k, v = (half(1, heads, seq, 64) for _ in range(3))
            return partial(functional.scaled_dot_product_attention, q, k, v, _random(seq, seq) > 0)
        case "causal", (heads, seq):
            q, k, v = (half(1, seq, heads, 128).transpose(1, 2) for _ in range(3))
            return partial(functional.scaled_dot_product_attention, q, k, v, is_causal=True)
        case "linear", (m, n, k):
            brain = partial(_random, dtype=torch.bfloat16)
            return partial(functional.linear, brain(m, k), brain(n, k), brain(n))
        case "rmsnorm", (rows, cols):
            return partial(functional.rms_norm, _random(rows, cols), (cols,), _random(cols))
        case "cumsum", (rows, cols):
            return partial(torch.cumsum, _random(rows, cols), 1)
        case "scale", (quads,):
            return partial(torch.mul, _random(4 * quads), 1.5)
    raise SystemExit(f"No library call is known for {example}.")


def library_us(example: str, shape: Shape) -> float:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return 1000 * float(do_bench(_call(example, *shape.values()), return_mode="median"))


def library_us_as_kopt_times(example: str, shapes: str, rounds: int = 31) -> float:
    """With L2 flushed by reading, and the stream held while the call is queued. `shapes` gives the sizes in order."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    call = _call(example, *(int(each.partition("=")[2]) for each in shapes.split(",")))
    flushed, times = torch.zeros(32 << 20, device="cuda"), []
    call()
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(2_000_000)
        flushed.sum()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
    return float(statistics.median(times))
