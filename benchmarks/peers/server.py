"""A minimal baseline server, with FastAPI and fp32 PyTorch.

Its weights are random, which does not affect the time that a request takes.
"""

import argparse
from typing import Any

import pandas as pd
import torch
import uvicorn
from fastapi import FastAPI
from network import Dcn
from pydantic import BaseModel

parser = argparse.ArgumentParser()
parser.add_argument("train")
parser.add_argument("--port", type=int)
arguments = parser.parse_args()
torch.set_num_threads(1)

log = pd.read_csv(arguments.train, dtype=str).drop(columns=["label", "timestamp"])
values = {name: log[name].unique() for name in log}
values["genres"] = pd.Series(values["genres"]).str.split("|").explode().unique()
rows_of = {name: {value: row for row, value in enumerate(ids, 1)} for name, ids in values.items()}
genres = rows_of.pop("genres")
tables = {name: torch.nn.Embedding(len(ids) + 1, 16) for name, ids in rows_of.items()}
genre_table, network = torch.nn.EmbeddingBag(len(genres) + 1, 16), Dcn(16 * len(values)).eval()
app = FastAPI()


class Request(BaseModel):
    rows: list[dict[str, Any]]
    context: dict[str, Any] = {}


@app.post("/predict")
def predict(request: Request) -> dict[str, list[float]]:
    rows = [request.context | row for row in request.rows]
    members, offsets = [], []
    for row in rows:
        offsets.append(len(members))
        members += [genres.get(genre, 0) for genre in row["genres"].split("|")]
    with torch.inference_mode():
        vectors = [
            table(torch.tensor([rows_of[name].get(str(row[name]), 0) for row in rows]))
            for name, table in tables.items()
        ]
        vectors.append(genre_table(torch.tensor(members), torch.tensor(offsets)))
        return {"scores": network(torch.cat(vectors, 1)).sigmoid().tolist()}


@app.post("/predict-on-loop")
async def predict_on_loop(request: Request) -> dict[str, list[float]]:
    """Predict on the event loop. This is faster, but a large request stalls all others."""
    return predict(request)


@app.post("/echo")
async def echo(request: Request) -> Request:
    return request


uvicorn.run(app, host="127.0.0.1", port=arguments.port, access_log=False)
