"""`shardrec recommend`: a list for one user, or for all."""

import json
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from embeddings.bags import Bags
from embeddings.keys import canonical_id
from recommender.config.loader import read_text
from recommender.config.messages import parse
from recommender.errors import InputError, counted, quoted
from recommender.inference.predict import Predictor
from recommender.inference.query import ItemQuery, Recommendation, UserLists
from recommender.tasks import HERE, Tasks, in_shares
from service.api.list_bodies import Recommend, as_json
from service.api.list_requests import given_in, resolve
from service.api.strict_json import decode
from service.cli.batch_model import BatchModel
from service.cli.output import write_rows
from service.home import Home
from service.live.opening import open_log
from service.live.settings import has_log
from service.registry.loaded import LoadedModel

_USERS_AT_ONCE = 4096
_MOST_THREADS = 4
_BATCHES_A_TASK = 8
_ROWS_AT_ONCE = 1 << 17
_NAMED_UNKNOWN = 5


def read_request(path: Path | None, k: int | None) -> Recommend:
    """Read a `recommend` request from a JSON file. `k`, if given, overrides the file's `k`."""
    if path is None:
        return Recommend(k=k) if k else Recommend()
    text = read_text(path, "request")
    try:
        request = parse(Recommend, decode(text.encode()))
    except InputError as error:
        field = "" if error.field in (None, "body") else f", {error.field}"
        raise InputError(f"{path}{field}: {error.message}") from None
    for key in ("user", "visitor"):
        if getattr(request, key) is not None:
            raise InputError(f"{path} names a `{key}`. Leave that to --user or --all-users.")
    return request.model_copy(update={"k": k} if k else {})


class Lists:
    """Makes the lists for one request, from one version with its live data."""

    def __init__(self, model: BatchModel, request: Recommend) -> None:
        self._batch_model = model
        resolved = resolve(given_in(request), stored_scenarios(model.loaded.name), verb="recommend")
        self._query, self._each = resolved.call.query, resolved.call.user
        try:
            self._ranker = (
                None if resolved.rerank is None else BatchModel.find(resolved.rerank, None)
            )
        except InputError as error:
            raise InputError(str(error), "rerank") from None

    @property
    def _model(self) -> LoadedModel:
        return self._batch_model.loaded

    @property
    def _reranker(self) -> Predictor | None:
        return self._ranker.loaded.predictor if self._ranker else None

    def print_reply(self, user: str) -> None:
        """Print the reply of the REST route, without `list`: these lists are not counted."""
        reply = {"version": self._model.version} | as_json(self._for_user(user))
        print(
            json.dumps(
                reply | ({"rerank_version": self._ranker.loaded.version} if self._ranker else {})
            )
        )

    def write(self, tasks: Tasks, user: str | None, output: str | None, spreadsheet: bool) -> None:
        """Write the list of one user, or of every user if `user` is None."""
        # With no user, this cold-start list exposes errors in the request before any output.
        listed = self._for_user(user)
        if user is not None and listed.fallback:
            print(
                f"The user {quoted(user)} is unknown, so these are popular items.", file=sys.stderr
            )
        _name_unknown([id for id in listed.unknown if id != canonical_id(user)])
        for column, values in listed.unmatched.items():
            some = ", ".join(map(quoted, values[:_NAMED_UNKNOWN]))
            print(f"No item has {some} as its {quoted(column)}.", file=sys.stderr)
        if user is None:
            tables = chain([_table([], UserLists.of([]), self._query)], self._for_all(tasks))
            write_rows(tables, output, spreadsheet)
        else:
            table = _table([canonical_id(user)], UserLists.of([listed]), self._query)
            write_rows([table], output, spreadsheet)

    def _for_user(self, user: str | None) -> Recommendation:
        asked = replace(self._each, user=user)
        return self._model.recommender.recommend(asked, self._query, self._reranker)

    def _for_all(self, tasks: Tasks) -> Iterator[pa.Table]:
        from service.live.users import all_users  # imported late, because it loads SQLAlchemy

        log = open_log(Home.at(), writable=False)
        ids_a_user = self._query.k + len(self._query.exclude) // 16
        at_once = min(_USERS_AT_ONCE, _ROWS_AT_ONCE // ids_a_user)
        if tasks is not HERE:
            batches = list(all_users(log, self._model, at_once))
            shares = in_shares(batches, max(tasks.slots, len(batches) // _BATCHES_A_TASK))
            yield from chain.from_iterable(tasks.stream("recommend", self._for_batches, shares))
            return
        # Threads let one batch's Python code overlap with another batch's matrix products.
        threads = min(_MOST_THREADS, torch.get_num_threads())
        share = (torch.get_num_threads() // threads,)
        with ThreadPoolExecutor(threads, "lists", torch.set_num_threads, share) as pool:
            waiting: deque[Future[pa.Table]] = deque()
            for users in all_users(log, self._model, at_once):
                waiting.append(pool.submit(self._for_users, users))
                if len(waiting) > threads:
                    yield waiting.popleft().result()
            yield from (table.result() for table in waiting)

    def _for_batches(self, batches: Sequence[list[str]]) -> list[pa.Table]:
        return list(map(self._for_users, batches))

    def _for_users(self, users: list[str]) -> pa.Table:
        lists = self._model.recommender.for_users(users, self._query, self._each, self._reranker)
        return _table(users, lists, self._query)


def stored_scenarios(model: str) -> dict[str, str]:
    home = Home.at()
    return open_log(home, writable=False).scenarios_of(model) if has_log(home) else {}


def _name_unknown(ids: list[str]) -> None:
    if ids:
        some = ", ".join(map(quoted, ids[:_NAMED_UNKNOWN]))
        print(
            f"The model lacks {counted(len(ids), 'item')} of the request: {some}.", file=sys.stderr
        )


def _table(users: Sequence[str | None], lists: UserLists, query: ItemQuery) -> pa.Table:
    ranks = Bags.ranges(np.full(len(users), query.offset + len(query.shown) + 1), lists.lengths)
    columns = {
        "user": pa.array(users, pa.string()).take(ranks.owners),
        "rank": pa.array(ranks.ids, pa.int32()),
        "item": lists.ids,
        "score": pa.array(lists.scores, pa.float64()),
    }

    def add(name: str, values: list[str | None]) -> None:
        while name in columns:
            name = f"item_{name}"
        columns[name] = pa.array(values, pa.string())

    names = list(dict.fromkeys(query.fields))
    for name in names:
        add(name, [fields[name] for fields in lists.fields])
    reasons = lists.because
    if query.because:
        add("because_source", [each.source for each in reasons])
        add("because_item", [each.item for each in reasons])
        for name in names:
            add(f"because_{name}", [each.fields[name] if each.fields else None for each in reasons])
    return pa.table(columns)
