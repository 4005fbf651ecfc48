"""DCNv2 in plain PyTorch, of the size that every contender uses."""

import torch
from torch import nn


class Dcn(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cross = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.deep = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
        self.head = nn.Linear(width + 64, 1)

    def forward(self, first: torch.Tensor) -> torch.Tensor:
        crossed = first
        for layer in self.cross:
            crossed = first * layer(crossed) + crossed
        return self.head(torch.cat([crossed, self.deep(first)], 1)).squeeze(1)
