"""The sequence model: that it reads order, and that it has what the other networks have."""

import numpy as np
import pandas as pd
import pytest
import torch

from embeddings.bags import Bags
from recommender.config.loader import parse_job
from recommender.inference.explain import explain
from recommender.inference.lookup import look_up
from recommender.inference.query import ItemQuery, UserQuery
from recommender.models.registry import family_of
from recommender.models.sequence.objective import log_sum_exp
from tests.support import shop
from tests.support.jobs import CPU, losses, with_workers
from tests.support.live import LATER, Live
from tests.support.ranks import on_ranks
from training.fit.trainer import Trainer


def test_it_recommends_what_follows_the_last_item_of_a_history(home):
    result = home.train(shop.but(shop.SEQUENCE, train={"epochs": 8}))
    assert result.main_value("served", "test") > 0.7
    recommend = home.load("next").recommender.recommend
    for history in (["i1", "i5", "i81", "i85"], ["i81", "i85", "i1", "i5"]):
        assert shop.follower(history[-1]) in recommend(UserQuery(history=history), ItemQuery(2)).ids


def test_a_state_depends_on_neither_later_items_nor_other_users():
    network = family_of(parse_job(shop.SEQUENCE)).new_network()
    vectors = torch.randn(9, 16)
    together = network.states(
        vectors, Bags.of([[1, 2, 3, 4], [], [5, 6]]), np.zeros(6, int), lambda x: x
    )
    prefixes = [[], [1], [1, 2], [1, 2, 3], [1, 2, 3, 4], [], [], [5], [5, 6]]
    alone = torch.cat(
        [
            network.last_states(vectors, Bags.of([prefix]), np.zeros(len(prefix), int))
            for prefix in prefixes
        ]
    )
    torch.testing.assert_close(together, alone)


def test_the_softmax_has_torchs_values_and_gradients():
    queries, negatives = (torch.randn(rows, 4, requires_grad=True) for rows in (5, 7))
    log_q = torch.rand(7).log()
    masked = (torch.tensor([0, 0, 3]), torch.tensor([1, 2, 6]))
    plain = (queries @ negatives.T - log_q).index_put(masked, torch.tensor(-torch.inf)).logsumexp(1)
    ours = log_sum_exp(queries, negatives, log_q, masked)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        *(
            torch.autograd.grad(each @ torch.arange(5.0), [queries, negatives])
            for each in (ours, plain)
        )
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tables", "optimizer"),
    [
        ({"sharding": "table_wise"}, "rowwise_adagrad"),
        ({"sharding": "row_wise", "placement": "cached"}, "rowwise_adagrad"),
        ({"sharding": "column_wise"}, "adagrad"),
        ({"sharding": "data_parallel"}, "sgd"),
    ],
)
def test_two_workers_have_the_losses_of_one(here, tables, optimizer):
    log = shop.walks()  # with more items than a step draws, and a context that changes
    log = log.assign(item=log.index % 1500, device=log.index // 5 % 2, wait=log.index % 3)
    log.to_csv(here.data / "walks.csv", index=False)
    job = shop.SEQUENCE | {"data": {"train": "walks.csv"}, "features": {"device": "id"}}
    job = shop.but(job, train={"optimizer": optimizer, "batch_size": 256}, weight="wait")
    (alone,) = on_ranks(1, losses, here.prepare(job))
    for sharded in on_ranks(2, losses, here.prepare(job | {"tables": tables}, 2)):
        np.testing.assert_allclose(sharded, alone, rtol=1e-4)


def stop_in_the_refit(run):
    Trainer(run, CPU).fit()
    run.folder.ask_to_stop()
    trainer = Trainer(type(run)(**vars(run) | {"folder": run.folder.refit}), CPU)
    trainer.fit()
    return trainer.state


@pytest.mark.slow
def test_two_workers_give_the_model_of_one_also_when_stopped_and_resumed(home):
    job = shop.but(
        shop.SEQUENCE, train={"epochs": 1, "batch_size": 512}, tables={"sharding": "row_wise"}
    )
    alone = home.train(job)
    run = home.prepare(job, 2)
    stopped, _ = on_ranks(2, stop_in_the_refit, run)
    assert stopped.step == 1 and not stopped.finished
    (run.folder.path / "cancel").unlink()
    sharded = home.finish(with_workers(run, 1))

    for name, weights in home.weights("next", 1).items():
        np.testing.assert_allclose(home.weights("next", 2)[name], weights, atol=1e-3)
    assert sharded.metrics["fp32"]["valid"] == pytest.approx(
        alone.metrics["fp32"]["valid"], abs=5e-3
    )


def test_predict_explain_and_lookup_read_the_network_of_an_auto_model(blended):
    model = blended.load("next")
    last = shop.walks().query("user == 'u3'").item.iloc[-1]
    rows = [{"user": "u3", "item": item} for item in (shop.follower(last), "i0")]
    explanation = explain(model.predictor, rows)
    assert explanation.scores == model.predictor.predict(rows).scores
    assert explanation.scores[0] > explanation.scores[1]
    assert set(explanation.contributions[0]) == {"user", "city", "item.history", "item"}
    assert look_up(model.served, "item", [["i1", "new"]]).found == [[True, False]]


@pytest.mark.parametrize("mark", ["gap", "type"])
def test_it_reads_the_gap_before_an_event_and_its_type(here, mark):
    """The third item is 20 after a purchase or a long pause, and otherwise 21."""
    rows = []
    for user in range(600):
        is_marked, first = user % 2, user % 19
        gap = 86400 if is_marked and mark == "gap" else 10
        kind = "buy" if is_marked and mark == "type" else "view"
        rows += [
            (user, first, 0, "view"),
            (user, 19, gap, kind),
            (user, 21 - is_marked, gap + 5, "view"),
        ]
    log = pd.DataFrame(rows, columns=["user", "item", "at", "kind"])
    log.assign(at=log["at"] + LATER).to_csv(here.data / "log.csv")
    job = shop.but(shop.SEQUENCE, train={"epochs": 8}) | {
        "features": {},
        "data": {"train": "log.csv", "split": {"by": "random"}},
    }
    here.train(job | {"event": {"column": "kind", "weights": {"view": 1, "buy": 1}}})
    live = Live(here, "next")
    for user, (_, _, gap, kind), expected in (("a", rows[1], "21"), ("b", rows[4], "20")):
        live.had(user, 3, type="view")
        live.had(user, 19, type=kind, time=LATER + gap)
        assert live.recommend(user).ids[0] == expected
