"""A blend is trained and judged on the signals that a server would have had."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embeddings.bags import Bags
from embeddings.keys import keys_of
from recommender.inference.lists.users import UserReader
from recommender.inference.query import UserQuery
from recommender.inference.served import ServedModel
from recommender.log.half_lives import HalfLives
from recommender.log.histories import SplitPart
from recommender.models.blend.candidates import all_sources, gather_candidates
from recommender.models.blend.examples import replayed_sources
from recommender.models.blend.surprise import surprises
from recommender.tasks import HERE
from service.live.follower import LogCursor
from tests.support import news
from tests.support.jobs import Home, with_models_of
from tests.support.live import Live
from training.evaluate.moments import choose_moments
from training.evaluate.replay import Replay
from training.evaluate.replay_report import judge_replay

JOB = {
    "name": "visits",
    "task": "retrieval",
    "data": {"train": "log.csv", "split": {"valid": 0.25}},
    "user": "user",
    "item": "item",
    "time": "time",
    "basket": "basket",
    "event": {"column": "type", "weights": {"view": 1, "purchase": 5, "impression": 0}},
    "repeats": True,
    "features": {"device": {"type": "id", "of": "context"}},
    "model": {"dim": 8},
    "train": {"epochs": 1, "refit": False},
    "export": {"bits": 32, "keep": 1},
}
ROWS, TRAINED_ROWS = 1200, 900


def visits(seed_of_later_rows=0):
    """Visits of three events each, over items that come and go."""

    def drawn(seed):
        random = np.random.default_rng(seed)
        visit = np.arange(ROWS) // 3
        columns = {
            "user": random.integers(50, size=ROWS)[visit],
            "item": visit // 10 + random.integers(12, size=ROWS),
            "time": 1_700_000_000 + 400 * visit + 20 * (np.arange(ROWS) % 3),
            "type": random.choice(["view", "purchase", "impression"], ROWS),
            "basket": visit,
            "device": random.choice(["phone", "desk"], ROWS)[visit],
        }
        return pd.DataFrame(columns)

    return pd.concat([drawn(0)[:1050], drawn(seed_of_later_rows)[1050:]])


def trained_on(log, folder):
    log.to_csv(folder / "log.csv", index=False)
    home = Home(folder / "home", folder)
    home.train(JOB)
    return home


def signals_by_item(sources, users, catalogue):
    """Return one user's candidates and their signals."""
    found = gather_candidates(sources, users, 100, Bags.empty(1), None)
    return dict(zip(catalogue.ids(found.positions.ids), found.signals, strict=True))


def training_signals(home, names=None):
    """Return by time and user key what the ranker was fitted to."""
    loaded = home.load("visits")
    stored, data = loaded.stored.up_to(SplitPart.PAST), loaded.stored.data
    *earlier, blend = stored.components
    model = ServedModel(
        stored.data,
        {name: stored.components[name] for name in earlier},
        {name: stored.families[name] for name in earlier},
    )
    replay = Replay.of_held_out(loaded.folder, data, "valid", [model], 10_000)
    states = replayed_sources(
        stored.components[blend].stored.counts, partial(replay.batches, model)
    )
    signals = {}
    for moment, (sources, batch) in zip(replay.moments, states, strict=True):
        sources = {name: sources[name] for name in names or sources}
        signals[moment.time, moment.users[0]] = signals_by_item(
            sources, batch.users.one(0), data.catalogue
        )
    return signals


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    home = trained_on(visits(), tmp_path_factory.mktemp("visits"))
    return home, training_signals(home)


@settings(max_examples=12)
@given(st.data())
def test_training_has_the_signals_of_a_server_that_has_had_the_same_events(
    fitted, tmp_path_factory, data
):
    home, signals = fitted
    time, user_key = data.draw(st.sampled_from(sorted(signals)))
    log = visits()
    sent = log[TRAINED_ROWS:].query("time < @time").to_dict("records")
    sent = data.draw(
        st.permutations([row | {"context": {"device": row.pop("device")}} for row in sent])
    )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(sent)), max_size=5)))

    live = Live(with_models_of(tmp_path_factory.mktemp("server"), home), "visits")
    live.model.stored, live.cursor = live.model.stored.up_to(SplitPart.PAST), LogCursor()
    live.item(0)  # so that the server follows its log before there is any event
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        live.events(
            [{key: row[key] for key in row.keys() - {"device"}} for row in sent[start:stop]]
        )

    row = log[(log.time >= time) & (keys_of(log.user.tolist()) == user_key)].iloc[0]
    asked = UserQuery(int(row.user), context={"device": row.device})
    users = UserReader(live.model.predictor, None).read([asked.user], asked, np.empty(0, np.int64))
    served = live.model.served
    *earlier, blend = served.components
    counts = served.components[blend].counts
    sources = all_sources(served.data, counts, {name: served.components[name] for name in earlier})
    assert set(sources) == {
        "sequence",
        "linear",
        "follows",
        "segment",
        "own",
        "due",
        "fresh",
        "impressions",
        "popular",
    }
    ours, theirs = (
        signals[time, user_key],
        signals_by_item(sources, users.batch, served.data.catalogue),
    )
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose(list(ours.values()), list(theirs.values()), atol=2e-3)


def test_no_later_event_changes_the_signals_of_a_moment(fitted, tmp_path):
    # The network and `linear` are left out, because validation chooses their settings.
    names = ["follows", "segment", "own", "due", "fresh", "impressions", "popular"]
    ours = training_signals(fitted[0], names)
    theirs = training_signals(trained_on(visits(seed_of_later_rows=1), tmp_path), names)
    changed_at = visits().time.iloc[1050]
    shared = [moment for moment in ours.keys() & theirs.keys() if moment[0] < changed_at]
    assert len(shared) > 20
    for moment in shared:
        known = visits().query("time < @moment[0]").item.astype(str).unique()
        np.testing.assert_allclose(
            [ours[moment][id] for id in known], [theirs[moment][id] for id in known], atol=1e-4
        )


def test_a_replay_gives_a_version_no_edge_for_having_learnt_other_parts(fitted):
    loaded = fitted[0].load("visits")
    models = [loaded.stored.up_to(part) for part in (SplitPart.PAST, SplitPart.TRAIN)]
    replay = Replay.of_held_out(loaded.folder, loaded.stored.data, "valid", models, 10_000)
    ours, theirs = (judge_replay(replay, each, HERE, with_rules=False)["served"] for each in models)
    assert ours.main == theirs.main > 0


def test_the_report_has_the_model_and_the_rules_with_live_events_and_without(newsroom):
    result = newsroom.load("news").manifest.result
    live, frozen = result.replay["valid"].metrics, result.metrics
    assert set(live) == {"served", "recent_popularity", "follows"}
    assert live["served"]["ndcg@10"] > live["recent_popularity"]["ndcg@10"]
    assert live["recent_popularity"]["ndcg@10"] > frozen["recent_popularity"]["valid"]["ndcg@10"]
    assert result.half_lives.trend in result.half_lives.counts


def test_the_trained_models_are_set_aside_while_new_items_are_the_popular_ones(fitted, tmp_path):
    live = Live(with_models_of(tmp_path, fitted[0]), "visits")
    live.model.stored, live.cursor = live.model.stored.up_to(SplitPart.PAST), LogCursor()
    live.item(0)
    now = int(visits().time.iloc[TRAINED_ROWS])

    def sources_that_serve():
        replies = [
            live.recommend(user, exclude_seen=True, k=20, because=True) for user in range(50)
        ]
        return {because.source for reply in replies for because in reply.because}

    def sell(items, time):
        events = [{"user": user, "item": item} for user in range(100, 130) for item in items]
        live.events([event | {"type": "purchase", "time": time} for event in events])

    sell(["one new item"], now + 60)
    assert sources_that_serve() & {"sequence", "linear"}
    sell(["a second", "a third"], now + 120)
    assert not sources_that_serve() & {"sequence", "linear"}
    assert {"one new item", "a second", "a third"} <= set(live.recommend(7).ids)


def test_only_what_the_validation_rows_alone_have_is_a_surprise(here, tmp_path):
    random = np.random.default_rng(0)
    rows = np.arange(20_000)
    items = np.minimum(random.geometric(0.1, len(rows)), 30).astype(str).astype(object)
    share = rows / len(rows)
    for name, start, stop in [("promoted", 0.8, 0.9), ("promoted later", 0.9, 1)]:
        chances = np.where((share >= start) & (share < stop), 0.1, 0.005)
        items[random.random(len(rows)) < chances] = name
    log = pd.DataFrame({"user": rows // 4, "item": items, "time": 1_700_000_000 + 600 * rows})
    log.to_csv(tmp_path / "log.csv", index=False)
    job = {key: JOB[key] for key in ("name", "task", "user", "item", "time")}
    here.train(
        job | {"data": {"train": "log.csv", "split": {"test": 0.1}}, "model": {"type": "linear"}}
    )

    data = here.load("visits").stored.data
    found = surprises(data.log.stored, data.log.half_lives, len(data.catalogue))
    by_item = dict(zip(data.catalogue.ids(np.arange(len(found))), found, strict=True))
    assert by_item.pop("promoted") > 1
    assert np.abs(list(by_item.values())).max() < 0.4


@pytest.mark.parametrize("days", [2, 20])
def test_half_lives_follow_how_fast_items_change_and_not_the_length_of_the_log(days):
    random = np.random.default_rng(0)
    ages = random.uniform(0, days * 86400, 20_000 * days)
    hourly = (ages // news.HOUR).astype(int) + random.geometric(0.4, len(ages))
    assert HalfLives.choose(hourly, ages).trend <= 1200
    assert HalfLives.choose(random.zipf(1.3, len(ages)) % 500, ages).trend > days * news.HOUR


def test_a_log_of_dates_keeps_half_lives_of_weeks_though_its_last_day_predicts_best():
    random = np.random.default_rng(0)
    days = random.integers(60, size=100_000)
    daily = days + random.geometric(0.7, len(days))
    chosen = HalfLives.choose(daily, days * 86400.0)
    assert chosen.counts[0] == chosen.trend < 86400 / 4
    assert chosen.longest > 30 * 86400


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 6)), max_size=80))
def test_a_moment_never_lacks_an_earlier_step_of_its_own_user(steps):
    times, users = np.array(sorted(set(steps)), int).reshape(-1, 2).T
    moments = choose_moments(times, users, 10_000)
    assert sorted(moments.ids) == list(range(len(times)))
    for number in range(len(moments)):
        asked = moments.ids_of(number)
        for step in asked:
            is_missed = (times >= times[asked[0]]) & (times < times[step])
            assert users[step] not in users[is_missed]
