import asyncio
import threading
from dataclasses import replace

import pytest

from recommender.config.filters import Condition
from recommender.errors import InputError
from recommender.inference.query import ItemQuery, Pin, UserQuery
from service.api import dispatch
from service.api.dispatch import BusyError, Dispatcher
from tests.support import shop


def test_waiting_requests_share_a_batch_and_a_bad_one_harms_no_other(trained, monkeypatch):
    predictor, sizes = trained.load("clicks").predictor, []
    rows = [{"user": f"u{n}", "item": "i1"} for n in range(8)]
    rows[2]["user"] = "unknown"
    alone = [predictor.predict([row]) for row in rows]
    monkeypatch.setattr(
        predictor,
        "predict",
        lambda rows, usual=predictor.predict: sizes.append(len(rows)) or usual(rows),
    )

    async def ask():
        dispatcher = Dispatcher()
        return await asyncio.gather(
            *(dispatcher.predict(predictor, [row], None, 50) for row in rows),
            return_exceptions=True,
        )

    asyncio.run(ask())
    assert sizes == [8]
    rows[5] = {"wait": "soon"}
    replies = asyncio.run(ask())
    assert isinstance(replies[5], InputError) and replies[5].field == "rows[0].wait"
    for number in set(range(8)) - {5}:
        assert replies[number].scores == pytest.approx(alone[number].scores, abs=1e-6)
        assert replies[number].unknown == alone[number].unknown


@pytest.mark.parametrize("name", ["buys", "clicks", "next"])
def test_waiting_lists_share_a_search_and_each_gets_what_it_would_alone(
    shop_home, name, monkeypatch
):
    recommender = shop_home.load(name).recommender
    cheap = [Condition(column="price", at_most=30)]
    calls = [
        (UserQuery("u1"), ItemQuery()),
        (UserQuery("nobody"), ItemQuery(exclude=["i1", "nothing"])),
        (UserQuery("u2"), ItemQuery(k=30, offset=90, fields=["price"], because=True)),
        (UserQuery("u1"), ItemQuery(exclude=[f"i{n}" for n in range(50)], pin=[Pin("i77", 2)])),
        (UserQuery("u3"), ItemQuery(filter=cheap)),
        (UserQuery("u4"), ItemQuery(filter=cheap, max_per={"tags": 1})),
        (UserQuery("u5", exclude_seen=False), ItemQuery()),
        (UserQuery("u5", history=["i3"]), ItemQuery()),
    ]
    alone = [recommender.recommend(*call) for call in calls]
    sizes = []
    usual = recommender.recommend_batch
    monkeypatch.setattr(
        recommender, "recommend_batch", lambda batch: sizes.append(len(batch)) or usual(batch)
    )

    async def ask(*more):
        dispatcher = Dispatcher()
        replies = [dispatcher.recommend(recommender, *call, 0.001) for call in (*calls, *more)]
        return await asyncio.gather(*replies, return_exceptions=True)

    replies = asyncio.run(ask())
    assert sizes == [4, 2, 1]
    *beside_a_bad_one, refusal = asyncio.run(ask((UserQuery("u1"), ItemQuery(fields=["hue"]))))
    assert isinstance(refusal, InputError) and refusal.field == "fields[0]"
    for reply, wanted in zip(replies + beside_a_bad_one, alone * 2, strict=True):
        assert reply.scores == pytest.approx(wanted.scores, abs=1e-4)
        assert replace(reply, scores=[]) == replace(wanted, scores=[])


def test_large_work_holds_up_nothing_small_and_its_queue_is_bounded(trained, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_WAITING", 2)
    predictor, release = trained.load("clicks").predictor, threading.Event()

    async def ask():
        dispatcher = Dispatcher()
        large = [asyncio.create_task(dispatcher.run(release.wait, large=True)) for _ in range(2)]
        try:
            assert len((await dispatcher.predict(predictor, [{}], None, 10)).scores) == 1
            assert await dispatcher.run(lambda: "small", large=False) == "small"
            with pytest.raises(BusyError):
                await dispatcher.run(release.wait, large=True)
            assert not any(task.done() for task in large)
        finally:
            release.set()

    asyncio.run(ask())


def test_where_a_request_runs_follows_its_work_not_its_bytes(trained, here):
    shop.log(300).to_csv(here.data / "log.csv", index=False)
    job = {"data": {"train": "log.csv"}, "features": {}, "train": {"epochs": 1}}
    here.train(shop.CLICKS | job | {"model": {"layers": [2048, 2048]}})

    def runs_on_the_event_loop(predictor):
        threads = []
        predictor.predict = lambda *_: threads.append(threading.current_thread())
        asyncio.run(Dispatcher().predict(predictor, [{}] * 500, {"user": "u1"}, 2000))
        return threads == [threading.current_thread()]

    assert runs_on_the_event_loop(trained.load("clicks").predictor)
    assert not runs_on_the_event_loop(here.load("clicks").predictor)
