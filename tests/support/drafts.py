"""Drafts a job as `init` does, and makes data for it."""

import numpy as np
import pandas as pd

from recommender.config.loader import parse_job, read_job
from recommender.models.registry import family_of
from training.draft.job import DraftRequest, draft_job
from training.read.paths import DataRoot


def draft_of(home, *paths, **roles):
    """The draft, once its text has been read back as the same job, and that job prepared."""
    draft = draft_job(DataRoot(home.data), DraftRequest(paths, **roles))
    home.path.mkdir(exist_ok=True)
    (home.path / "job.yaml").write_text(draft.text)
    # A model's own keys stay text until its family reads them.
    read, given = read_job(home.path / "job.yaml"), parse_job(draft.job)
    assert read.model_copy(update={"model": given.model}) == given
    assert family_of(read).options == family_of(given).options
    draft.prepared = home.prepared(draft.job)
    return draft


def order_lines():
    """As a till exports them: with returns, customers without a number, and regulars."""
    random = np.random.default_rng(0)
    invoices = np.arange(300).repeat(5)
    customers = invoices % 40
    items = (3 * customers + random.integers(12, size=1500)) % 90
    return pd.DataFrame(
        {
            "InvoiceNo": 536000 + invoices,
            "StockCode": [f"8{item}A" for item in items],
            "Description": [f"RED MUG, SIZE {item}" for item in items],
            "Quantity": np.where(np.arange(1500) % 50, random.integers(1, 13, size=1500), -2),
            "InvoiceDate": pd.Timestamp("2011-01-01") + pd.to_timedelta(invoices * 7, "h"),
            "CustomerID": np.where(invoices % 7, 17000 + customers, np.nan),
        }
    )
