"""Draws the speed ratios of a run: python -m benchmarks.chart FIGURES > docs/speed.svg"""

import json
import sys
from pathlib import Path

from benchmarks.bench import Json

_LABEL_WIDTH, _BAR_WIDTH, _ROW_HEIGHT = 430, 300, 26


def ratios(figures: Json) -> dict[str, float]:
    """Return shardrec's speedup over each peer, by the bar's label."""
    click, wide, serving = figures["click"], figures["wide"], figures["serving"]
    speeds = {
        name: contender["rows a second"]["mean"]
        for name, contender in click.items()
        if "test AUC" in contender
    }
    goal = [click[name]["seconds to the goal"] for name in ("fuxictr", "shardrec")]
    many, one, wide_request = (
        {who: spread["mean"] for who, spread in case.items()} for case in serving.values()
    )
    lookup, million = figures["lookup"]["1 threads"], figures["million"]
    return {
        "Training ML-1M, against the fastest peer": speeds.pop("shardrec") / max(speeds.values()),
        "Time to an AUC of 0.90, against FuxiCTR": goal[0] / goal[1],
        "Training 26 large tables, against torch-rechub": wide["shardrec"] / wide["rechub"],
        "The same, against plain sparse PyTorch": wide["shardrec"] / wide["plain"],
        "One row, 64 connections, against FastAPI + PyTorch": many["shardrec"] / many["plain"],
        "One row, 1 connection, against the same": one["plain"] / one["shardrec"],
        "500 candidates, against the same": wide_request["plain"] / wide_request["shardrec"],
        "int4 lookup with a perfect hash, against nn.EmbeddingBag": (
            lookup["fp32 ms"] / lookup["perfect ms"]
        ),
        "Lists for a million users, against implicit": figures["all_users"]["ratio"]["mean"],
        "Top 10 of a million, against an exact product": (
            million["exact ms"] / million["recommend ms"]
        ),
    }


def draw(bars: dict[str, float]) -> str:
    scale, bottom = _BAR_WIDTH / max(bars.values()), _ROW_HEIGHT * (len(bars) + 1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LABEL_WIDTH + _BAR_WIDTH + 70}" '
        f'height="{bottom + 30}" font-family="sans-serif" font-size="14">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for number, (label, ratio) in enumerate(bars.items(), 1):
        y, width = number * _ROW_HEIGHT, round(ratio * scale)
        parts += [
            f'<text x="{_LABEL_WIDTH - 10}" y="{y}" text-anchor="end">{label}</text>',
            f'<rect x="{_LABEL_WIDTH}" y="{y - 14}" width="{width}" height="18" fill="#3b6fc4"/>',
            f'<text x="{_LABEL_WIDTH + width + 6}" y="{y}">{ratio:.1f}&#215;</text>',
        ]
    level = _LABEL_WIDTH + round(scale)
    parts += [
        f'<path d="M{level} 6V{bottom - 8}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{bottom + 10}" text-anchor="middle">as fast as the peer</text>',
    ]
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(draw(ratios(json.loads(Path(sys.argv[1]).read_text()))))
