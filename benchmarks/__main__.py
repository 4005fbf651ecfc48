"""Runs the benchmarks, and keeps their figures in WORK/figures.json."""

import argparse
import json
import shutil
from pathlib import Path

from benchmarks import (
    baskets,
    click,
    compression,
    default_model,
    list_speed,
    live_replay,
    live_speed,
    news_replay,
    news_simulation,
    next_items,
    ranking,
    retrieval,
    scale,
    serving,
    shop_pages,
    shown_lists,
    site_calls,
    sources,
    speed,
    stages,
    storage,
    unattended,
)
from benchmarks.bench import Bench

ALL = {
    function.__name__: function
    for function in (
        click.click,
        *(ranking.ranking_defaults, ranking.several_labels, ranking.ranking_history),
        *(ranking.more_criteo, ranking.linear_cost, ranking.tuning),
        *(shown_lists.trivago, shown_lists.position_bias, shown_lists.counts_cost),
        *(speed.wide, speed.wide_workers, speed.workers, speed.start),
        *(serving.serving, serving.lookup),
        *(list_speed.linear_start, list_speed.many_callers, list_speed.all_users),
        *(compression.compression, compression.long_tail),
        *(retrieval.top10, retrieval.top10_peers, retrieval.strangers, retrieval.million),
        *(next_items.next_month, next_items.next_movie, next_items.next_beauty),
        *(next_items.next_groceries, next_items.next_movie_shuffled),
        *(news_replay.news_replay, news_replay.news_nights, news_simulation.news_simulation),
        *(next_items.sessions, next_items.next_rules, next_items.next_sasrec),
        *(next_items.new_items, next_items.blend_latency, next_items.blend_scale),
        *(live_replay.live_replay, live_replay.live_replay_two_tower),
        *(live_speed.live_delay, live_speed.live_intake, live_speed.live_overlay),
        *(default_model.list_rate, default_model.list_rate_million),
        *(default_model.lists_during_job, default_model.job_time, default_model.job_against_ease),
        baskets.baskets,
        *(unattended.thirty_nights, unattended.hourly_looks, unattended.busy_machine),
        *(storage.bucket_cost, storage.backup_cost),
        *(shop_pages.rules_cost, shop_pages.rules_cost_million),
        *(site_calls.search, site_calls.audience, site_calls.maximize),
        *(site_calls.variants, site_calls.page_cost, unattended.value_looks),
        site_calls.site_growth,
        *(scale.large_tables, scale.many_users, scale.warm_start),
        *(stages.job_share, stages.plan_cost, stages.many_clicks, stages.many_events),
        *(sources.same_model, sources.source_memory, sources.drafted_month, sources.drafted_others),
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds the data sets")
parser.add_argument("names", nargs="*", help=f"all unless given: {', '.join(ALL)}")
parser.add_argument("--work", type=Path, default=Path(".bench"))
parser.add_argument("--peers", type=Path, default=Path(".venv-peers"), help="their environment")
parser.add_argument("--rectools", type=Path, default=Path(".venv-rectools"), help="its environment")
parser.add_argument("--keep-models", action="store_true", help="reuse those of the last run")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(ALL):
    parser.error(f"no such benchmark: {', '.join(unknown)}")
if not (arguments.data / "ml-1m").is_dir():
    parser.error(f"{arguments.data} has no ml-1m folder. See docs/benchmarks.md.")

work = arguments.work.resolve()
if not arguments.keep_models:
    shutil.rmtree(work / "home", ignore_errors=True)
(work / "home").mkdir(parents=True, exist_ok=True)
pythons = [
    str(venv.absolute() / "bin" / "python") for venv in (arguments.peers, arguments.rectools)
]
bench = Bench(arguments.data.resolve(), work, *pythons)
for name in arguments.names or ALL:
    figures = {name: ALL[name](bench)}
    print(json.dumps(figures), flush=True)
    earlier = json.loads(path.read_text()) if (path := work / "figures.json").exists() else {}
    path.write_text(json.dumps(earlier | figures, indent=1))
