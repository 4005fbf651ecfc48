"""`shardrec recommend`: a list for one user, or for all."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pyarrow as pa

from embeddings.keys import canonical_id
from recommender.config.loader import read_text
from recommender.config.messages import parse
from recommender.errors import InputError, counted, quoted
from recommender.inference.lists.query import ItemQuery, Recommendation
from service.api.list_bodies import Recommend, as_json
from service.api.strict_json import decode
from service.cli.batch import load
from service.cli.output import write_rows
from service.home import home_folder
from service.live.settings import open_log
from service.registry.loaded import LoadedModel

_USERS_AT_ONCE = 1024
_ROWS_AT_ONCE = 1 << 17
_NAMED_UNKNOWN = 5


def read_request(path: Path | None, k: int | None) -> Recommend:
    """The body of a `recommend` call. The command line's `k` takes the place of its own."""
    if path is None:
        return Recommend(k=k or 10)
    text = read_text(path, "request")
    try:
        request = parse(Recommend, decode(text.encode()))
    except InputError as error:
        field = "" if error.field in (None, "body") else f", {error.field}"
        raise InputError(f"{path}{field}: {error.message}") from None
    if request.user is not None:
        raise InputError(f"{path} names a `user`. Leave that to --user or --all-users.")
    return request.model_copy(update={"k": k or request.k})


class Lists:
    """One request's lists, from one version with its live data."""

    def __init__(self, model: LoadedModel, request: Recommend) -> None:
        self._model = model
        self._query = request.item_query()
        self._each = request.user_query()
        try:
            self._ranker = None if request.rerank is None else load(request.rerank, None)
        except InputError as error:
            raise InputError(str(error), "rerank") from None
        self._reranker = self._ranker.predictor if self._ranker else None

    def print_reply(self, user: str) -> None:
        """As the route's, but for `list`: no list is counted."""
        reply = {"version": self._model.version} | as_json(self._for_user(user))
        print(
            json.dumps(reply | ({"rerank_version": self._ranker.version} if self._ranker else {}))
        )

    def write(self, user: str | None, output: str | None, spreadsheet: bool) -> None:
        """For one user, or with None for all."""
        # A stranger's list shows any mistake in the request, before a line is written.
        listed = self._for_user(user)
        if user is not None and listed.fallback:
            print(
                f"The user {quoted(user)} is unknown, so these are popular items.", file=sys.stderr
            )
        _name_unknown([id for id in listed.unknown if id != canonical_id(user)])
        if user is None:
            tables = chain([_table([], [], self._query)], self._for_all())
            write_rows(tables, output, spreadsheet)
        else:
            write_rows([_table([canonical_id(user)], [listed], self._query)], output, spreadsheet)

    def _for_user(self, user: str | None) -> Recommendation:
        asked = replace(self._each, user=user)
        return self._model.recommender.recommend(asked, self._query, self._reranker)

    def _for_all(self) -> Iterator[pa.Table]:
        from service.live.users import all_users  # SQLAlchemy, which one user's list may not need

        log = open_log(home_folder(), writable=False)
        at_once = min(_USERS_AT_ONCE, _ROWS_AT_ONCE // self._query.k)
        for users in all_users(log, self._model, at_once):
            lists = self._model.recommender.for_users(
                users, self._query, self._each, self._reranker
            )
            yield _table(users, lists, self._query)


def _name_unknown(ids: list[str]) -> None:
    if ids:
        some = ", ".join(map(quoted, ids[:_NAMED_UNKNOWN]))
        print(
            f"The model lacks {counted(len(ids), 'item')} of the request: {some}.", file=sys.stderr
        )


def _table(
    users: Sequence[str | None], lists: Sequence[Recommendation], query: ItemQuery
) -> pa.Table:
    user_column: list[str | None] = []
    ranks: list[int] = []
    for user, listed in zip(users, lists, strict=True):
        user_column += [user] * len(listed.ids)
        ranks += range(query.offset + 1, query.offset + len(listed.ids) + 1)
    columns = {
        "user": pa.array(user_column, pa.string()),
        "rank": pa.array(ranks, pa.int32()),
        "item": pa.array([id for listed in lists for id in listed.ids], pa.string()),
        "score": pa.array([score for listed in lists for score in listed.scores], pa.float64()),
    }

    def add(name: str, values: list[str | None]) -> None:
        while name in columns:
            name = f"item_{name}"
        columns[name] = pa.array(values, pa.string())

    names = list(dict.fromkeys(query.fields))
    for name in names:
        add(name, [fields[name] for listed in lists for fields in listed.fields or ()])
    reasons = [each for listed in lists for each in listed.because or ()]
    if query.because:
        add("because_source", [each.source for each in reasons])
        add("because_item", [each.item for each in reasons])
        for name in names:
            add(f"because_{name}", [each.fields[name] if each.fields else None for each in reasons])
    return pa.table(columns)
