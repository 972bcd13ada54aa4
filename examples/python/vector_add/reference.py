"""A task in GPU MODE's form."""

import torch


def generate_input(size, seed):
    generator = torch.Generator(device="cuda").manual_seed(seed)
    first, second = (torch.randn(size, size, generator=generator, device="cuda").half() for _ in range(2))
    return first, second, torch.empty_like(first)


def ref_kernel(data):
    first, second, total = data
    return total.copy_(first + second)


def check_implementation(data, output):
    close = torch.allclose(output, ref_kernel(data), rtol=1e-2, atol=1e-2)
    return close, "" if close else "the sums differ"
