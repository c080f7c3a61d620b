"""Console output of evaluation tables."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence

from rich.table import Table

from pipeline.core.console import create_console
from pipeline.dataset.evaluation.rows import Row


def print_rows(rows: Sequence[Row], as_json: bool) -> None:
    """Print the rows of `eval` or `evaluate` to stdout. Several benchmarks share one table."""
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    has_several_benchmarks = len({row["benchmark"] for row in rows if "benchmark" in row}) > 1

    def get_title(row: Row) -> str:
        return row["table"].partition(",")[0] if has_several_benchmarks and "benchmark" in row else row["table"]

    for title, group in itertools.groupby(rows, get_title):
        table_rows = list(group)
        label_names = ["benchmark", "samples", "method"] if title != table_rows[0]["table"] else ["method"]
        reflection_free_rows = [row | row["reflection_free"] for row in table_rows if "reflection_free" in row]
        _print_means(title, table_rows, label_names)
        _print_means(f"{title}: samples without a reflection", reflection_free_rows, label_names)


def print_score_table(
    title: str,
    rows: Sequence[Row],
    score_names: Sequence[str],
    caption: str | None,
    label_names: Sequence[str] = ("method",),
) -> None:
    """Print the `label_names` and the `score_names` of each of `rows` to stdout. A missing score is left blank."""
    table = Table(title=title, caption=caption)
    for name in label_names:
        table.add_column(name, overflow="fold")
    for name in score_names:
        table.add_column(name, justify="right", no_wrap=True)
    for row in rows:
        scores = (f"{row[name]:.{3 if 'ssim' in name else 2}f}" if name in row else "" for name in score_names)
        table.add_row(*(str(row[name]) for name in label_names), *scores)
    create_console().print(table)


def _print_means(title: str, rows: Sequence[Row], label_names: Sequence[str]) -> None:
    if rows := [row for row in rows if row["samples"]]:
        score_names = list(dict.fromkeys(name for row in rows for name in row["per_sample"][0] if name != "key"))
        caption = None if "samples" in label_names else f"means over {rows[0]['samples']:,} samples"
        print_score_table(title, rows, score_names, caption, label_names)
