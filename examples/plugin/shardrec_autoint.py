"""AutoInt (arXiv 1810.11921): self-attention between the features of a row."""

import torch
from pydantic import Field
from torch import Tensor, nn

import shardrec


class AutoInt(shardrec.RankingNetwork):
    """A job chooses it with `model: {type: autoint, heads: 2}`."""

    class Options(shardrec.Options):
        heads: int = Field(2, ge=1, le=16)

    def __init__(self, shape: shardrec.NetworkShape) -> None:
        super().__init__(shape)
        width = 16 * shape.options.heads
        self.tokens = nn.Sequential(nn.Linear(shape.dim, width, bias=False), nn.LayerNorm(width))
        # A vector for each feature tells attention which is which.
        self.features = nn.Parameter(0.1 * torch.randn(shape.features, width))
        self.attention = nn.MultiheadAttention(width, shape.options.heads, batch_first=True)
        self.head = nn.Sequential(
            nn.Linear(shape.features * width + shape.numbers, 64),
            nn.ReLU(),
            nn.Linear(64, shape.targets),
        )

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        tokens = self.tokens(embeddings) + self.features
        attended, _ = self.attention(tokens, tokens, tokens, need_weights=False)
        return self.head(torch.cat([(tokens + attended).flatten(1), numbers], 1))
