"""Versions and baselines on a later file."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

from recommender.errors import InputError
from recommender.inference.query import ItemQuery, UserQuery
from tests.support import orders, shop
from tests.support.jobs import Home
from tests.support.live import Live


@pytest.fixture
def home(shop_home, tmp_path):
    return Home(shop_home.path, shutil.copytree(shop_home.data, tmp_path / "data"))


def evaluate(home, name, rows, versions=None, **options):
    rows.to_csv(home.data / "later.csv", index=False, **options)
    evaluation = home.evaluate(name, "later.csv", versions)
    return evaluation, {each.name: each for each in evaluation.contenders}


def scores(home, name, version, rows):
    given = rows[["user", "item", "at", "wait"]].to_dict("records")
    return np.array(home.load(name, version).predictor.predict(given).scores)


def served_ndcg(recommender, wanted, **user):
    gains = []
    for id, items in wanted.items():
        listed = recommender.recommend(UserQuery(id, **user), ItemQuery()).ids
        truth = [item in items for item in listed] + [True] * len(items - set(listed))
        gains.append(ndcg_score([truth], [-np.arange(len(truth))], k=10))
    return np.array(gains)


def test_binary_versions_are_compared_in_pairs_by_user(home):
    rows = shop.log(3000, seed=5)
    evaluation, by_name = evaluate(home, "clicks", rows)
    assert list(by_name) == ["version 1", "version 2", "mean", "item_mean"]
    assert (evaluation.rows.used, evaluation.users) == (3000, rows.user.nunique())
    first, second = (scores(home, "clicks", version, rows) for version in (1, 2))
    assert by_name["version 1"].metrics["auc"] == pytest.approx(roc_auc_score(rows.click, first))
    assert by_name["mean"].metrics["auc"] == 0.5
    assert "beats the baseline" in evaluation.notes[1]

    def difference(index):
        labels = rows.click.to_numpy()[index]
        return roc_auc_score(labels, second[index]) - roc_auc_score(labels, first[index])

    random = np.random.default_rng(0)
    by_user = list(rows.groupby("user").indices.values())
    draws = random.integers(len(by_user), size=(200, len(by_user)))
    resampled = [difference(np.concatenate([by_user[n] for n in draw])) for draw in draws]
    assert by_name["version 2"].difference == pytest.approx(difference(rows.index))
    assert by_name["version 2"].difference_error == pytest.approx(np.std(resampled), rel=0.2)

    _, repeated = evaluate(home, "clicks", pd.concat([rows] * 4))
    assert repeated["version 1"].standard_error == pytest.approx(
        by_name["version 1"].standard_error, rel=1e-3
    )


def test_a_regression_with_other_separators_times_and_fewer_columns(home):
    rows = shop.log(1000, seed=5)
    expected = np.sqrt(
        np.mean((scores(home, "stars", 1, rows.assign(wait=None)) - rows.stars) ** 2)
    )
    saved = rows.assign(at=pd.to_datetime(rows["at"], unit="s")).drop(columns="wait")
    evaluation, by_name = evaluate(
        home, "stars", saved.rename(columns=str.upper), sep=";", decimal=","
    )
    assert by_name["version 1"].metrics["rmse"] == pytest.approx(expected, rel=1e-4)
    assert by_name["mean"].metrics["rmse"] == pytest.approx(rows.stars.std(), rel=0.02)
    assert by_name["mean"].difference > 0 and "lack 'wait', which" in evaluation.notes[1]


def test_the_mean_of_each_item_is_a_real_baseline(here):
    def log(seed):
        rows = shop.log(6000, seed)
        appeal = rows.item.map(shop.group) / 4 + 0.1
        return rows.assign(
            click=1 * (np.random.default_rng(seed).random(6000) < appeal), stars=appeal
        )

    log(0).to_csv(here.data / "log.csv", index=False)
    small = {"data": {"train": "log.csv"}, "features": {}, "train": {"epochs": 1}}
    for job in (shop.CLICKS, shop.STARS):
        here.train(job | small)
    assert evaluate(here, "clicks", log(1))[1]["item_mean"].metrics["auc"] > 0.78
    by_name = evaluate(here, "stars", log(1))[1]
    assert by_name["item_mean"].metrics["rmse"] < 0.85 * by_name["mean"].metrics["rmse"]


def test_retrieval_is_judged_as_recommend_answers_without_rows_that_it_has_learnt(here):
    orders.write(here.data)
    here.train(orders.JOB)
    here.train(orders.JOB | {"promote": "never", "model": {"type": "linear", "neighbours": 1}})
    later = orders.later_orders()
    later.loc[:20, "customer"] = "newcomer"
    later.loc[30, "sku"] = "new product"
    Live(here, "shop").events(
        later.rename(columns={"customer": "user", "sku": "item"}).to_dict("records")
    )

    old = orders.orders()
    evaluation, by_name = evaluate(here, "shop", pd.concat([old, later]))
    assert (evaluation.rows.used, evaluation.rows.learnt) == (len(later), len(old))
    assert list(by_name)[2:] == ["popularity", "recent_popularity", "own_items"]
    wanted = later.groupby("customer").sku.agg(set)
    first, second = (served_ndcg(here.load("shop", n).recommender, wanted) for n in (1, 2))
    assert by_name["version 1"].metrics["ndcg@10"] == pytest.approx(first.mean())
    assert by_name["version 2"].difference == pytest.approx((second - first).mean())
    paired_error = (second - first).std() / len(wanted) ** 0.5
    assert by_name["version 2"].difference_error == pytest.approx(paired_error)
    assert (
        by_name["version 1"].segments["known_users"].users == wanted.index.isin(old.customer).sum()
    )

    had = old.groupby("customer").sku.agg(set)
    new = {user: items - had.get(user, set()) for user, items in wanted.items()}
    new = {user: items for user, items in new.items() if items}
    on_new = served_ndcg(here.load("shop").recommender, new, exclude_seen=True)
    assert by_name["version 1"].segments["new_items"].metric == pytest.approx(on_new.mean())

    assert "training rows" in evaluate(here, "shop", old[["customer", "sku"]])[0].notes[-1]
    assert "no difference can be told" in evaluate(here, "shop", later.head(9))[0].notes[0]
    _, bare = evaluate(here, "shop", later[["customer", "sku"]])
    assert bare["version 1"].metrics == by_name["version 1"].metrics


def test_new_sessions_are_judged_on_their_last_event(home):
    sessions = shop.walks(4, seed=3).assign(user=lambda log: "new-" + log.user)
    evaluation, by_name = evaluate(home, "next", sessions.assign(at=sessions["at"] + 10**7))
    assert evaluation.users == shop.USERS and "as sessions are" in evaluation.notes[-1]
    assert by_name["version 1"].metrics["ndcg@10"] > 0.7 > by_name["popularity"].metrics["ndcg@10"]


def test_a_new_session_with_several_baskets_is_judged_on_the_last_of_them(here):
    orders.write(here.data)
    here.train(orders.JOB)
    later = orders.later_orders()
    later = later[later.groupby("customer").order_no.transform("nunique") > 1]
    _, by_name = evaluate(here, "shop", later.assign(customer="new-" + later.customer))

    recommender = here.load("shop").recommender
    gains = []
    for _, lines in later.groupby("customer"):
        is_last = lines.order_no == lines.order_no.iloc[-1]
        wanted = {"stranger": set(lines.sku[is_last])}
        gains += [served_ndcg(recommender, wanted, history=lines.sku[~is_last].tolist())]
    assert by_name["version 1"].metrics["ndcg@10"] == pytest.approx(np.mean(gains))


def test_the_job_s_filter_applies_and_training_rows_are_noticed(home):
    rows = shop.log(2000, seed=5)
    evaluation, _ = evaluate(home, "buys", rows)
    assert evaluation.rows.filtered == (rows.click == 0).sum() and evaluation.rows.learnt
    assert "training rows" in evaluate(home, "clicks", shop.log().head(500))[0].notes[-1]
    assert "AUC is null" in evaluate(home, "clicks", rows.query("click == 1"))[0].notes[0]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("clicks", lambda rows: rows.drop(columns="click"), "has no column 'click'"),
        ("clicks", lambda rows: rows.assign(click="maybe"), "line 2, column 'click'"),
        ("clicks", lambda rows: rows.head(0), "has no row to judge by"),
        ("buys", lambda rows: rows.assign(click=0), "filter or a blank id drops 100 rows"),
        ("buys", lambda rows: rows, "no positive row that these versions do not have"),
        ("next", lambda rows: rows.assign(at="01/02/2024"), "day-first or month-first"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_judge_is_refused(home, name, change, message):
    with pytest.raises(InputError, match=message):
        evaluate(home, name, change(shop.log().head(100)))


def test_ids_that_a_spreadsheet_has_rewritten_are_noticed(home):
    rows = shop.log(500, seed=5)
    notes = evaluate(home, "buys", rows.assign(item=rows.item.str.upper()))[0].notes
    assert any(note.startswith("In 100% of the rows, 'item' is an id that") for note in notes)


def test_a_column_that_only_a_later_version_reads_is_missed(home):
    home.train(shop.but(shop.CLICKS, features={"unused": "id"}, train={"epochs": 1}))
    evaluation, _ = evaluate(home, "clicks", shop.log(500, seed=5).drop(columns="unused"), [1, 3])
    assert "lack 'unused', which the job of version 3 read" in evaluation.notes[-1]


def test_versions_of_other_tasks_are_not_compared(home):
    shutil.copytree(home.registry.folder("stars"), home.registry.root / "clicks" / "3")
    with pytest.raises(InputError, match="versions: version 3 has another task"):
        home.evaluate("clicks", "log.csv", [1, 3])
