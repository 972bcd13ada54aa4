"""A problem in KernelBench's form."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(features) + 0.5)

    def forward(self, x):
        return torch.softmax(x * self.gain, dim=1)


rows = 64
features = 1000


def get_inputs():
    return [torch.rand(rows, features)]


def get_init_inputs():
    return [features]
