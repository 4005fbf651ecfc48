"""A plug-in of each kind, and a package that provides them through entry points."""

from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

import shardrec
from recommender.plugins import load_class

ENTRY_POINTS = """
[shardrec.models]
pairs = tests.support.plugins:Pairs
gru = tests.support.plugins:Gru
dcn = tests.support.plugins:Pairs
broken = tests.support.absent:Network
no_network = tests.support.plugins:Postcode

[shardrec.sources]
followers = tests.support.plugins:Followers
popular = tests.support.plugins:Followers

[shardrec.features]
postcode = tests.support.plugins:Postcode
"""


class Pairs(shardrec.RankingNetwork):
    """It has running statistics and dropout, and names that shardrec's own parts have too."""

    class Options(shardrec.Options):
        hidden: int = 16

    def __init__(self, shape):
        super().__init__(shape)
        hidden = shape.options.hidden
        self.linear = nn.Linear(shape.features**2 + shape.numbers, hidden)
        self.attention = nn.Sequential(nn.BatchNorm1d(hidden), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Linear(hidden, shape.targets)
        self.register_buffer("is_pair", torch.ones(shape.features, shape.features).bool().triu(1))

    def forward(self, embeddings, numbers):
        products = embeddings @ embeddings.mT * self.is_pair
        hidden = self.attention(self.linear(torch.cat([products.flatten(1), numbers], 1)))
        return (self.head(hidden) + products.sum((1, 2))[:, None]).squeeze(1)


class Gru(shardrec.SequenceNetwork):
    def __init__(self, shape):
        super().__init__(shape)
        self.gru = nn.GRU(shape.dim, shape.dim, batch_first=True)

    def forward(self, tokens):
        return tokens + self.gru(tokens)[0]


class Followers(shardrec.CandidateSource):
    """What has come some steps after the user's last item."""

    class Options(shardrec.Options):
        steps: int = 1

    def fit(self, data):
        assert len(data.item_column("title")) == len(data.item_ids)
        counts = np.zeros((len(data.item_ids),) * 2, np.float32)
        for items in data.histories():
            np.add.at(counts, (items[: -self.options.steps], items[self.options.steps :]), 1)
        return {"counts": counts}

    def score(self, arrays, history):
        counts = arrays["counts"][history[-1]]
        return counts.nonzero()[0], counts[counts > 0]


class Postcode(shardrec.Feature):
    class Options(shardrec.Options):
        length: int = 1

    width = 1

    def ids(self, value):
        if not value[0].isalpha():
            raise ValueError("is no postcode")
        return [value[: self.options.length]]

    def numbers(self, value):
        return [len(value)]


def write_package(folder):
    """With `folder` on the path, the package `toys` 1.2 counts as installed."""
    about = folder / "toys-1.2.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: toys\nVersion: 1.2\n")
    (about / "entry_points.txt").write_text(ENTRY_POINTS)
    return folder


@contextmanager
def installed(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.syspath_prepend(write_package(folder))
        yield
    load_class.cache_clear()
