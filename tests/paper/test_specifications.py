"""The summary of the specification curve, on results with a known answer."""

import numpy as np
import pandas as pd
import pytest

from cdonbd_lib import EvaluationProtocol
from cdonbd_lib.evaluation.comparison import Comparison
from cdonbd_lib.evaluation.result import NESTED_SELECTION, CrossValidationResult
from cdonbd_lib.paper import reported, specifications

DESIGN = pd.DataFrame({"cdon_rate": [0.1, 0.1, 0.2, 0.2], "window": [5, 10, 5, 10]})


@pytest.fixture(scope="module")
def task(paper_sized_config):
    return reported.find_closest_task(paper_sized_config.tasks, "COBRE", "SZ vs HC")


def build_result(task, method, *correct_counts):
    """Build a result with these numbers of correct subjects, out of 74, under each protocol."""
    predictions = {
        protocol: task.build_predictions(np.where((np.arange(74) < count) == task.y_true, 1.0, -1.0)[None])
        for protocol, count in zip(EvaluationProtocol, correct_counts, strict=False)
    }
    return CrossValidationResult(task, method, (0,), predictions, {})


def summarize_results(task, counts, gensim_count):
    results = [build_result(task, number, *row) for number, row in enumerate(counts)]
    comparison = Comparison([*results, build_result(task, NESTED_SELECTION, 40)])
    curve = specifications.build_curve(DESIGN, comparison)
    gensim = Comparison([build_result(task, "gensim", 37, gensim_count, 37)])
    return curve, specifications.summarize_curve(curve, ["cdon_rate"], comparison, gensim)


def test_summary_counts_the_specifications_at_the_papers_level(task):
    curve, summary = summarize_results(task, [(37, 70, 73), (52, 69, 50), (30, 74, 74), (40, 40, 40)], 50)
    assert curve[list(DESIGN)].equals(DESIGN)
    assert (74 * curve["shuffled_acc"]).tolist() == pytest.approx([73, 50, 74, 40])
    row = summary.iloc[0]
    assert row["threshold"] == pytest.approx(0.5 + 0.9 * 0.486)  # 69.4 of 74
    assert row[["reached_share", "leak_free_share", "shuffled_acc_min", "best_acc", "nested_acc"]].tolist() == (
        pytest.approx([0.5, 0, 73 / 74, 52 / 74, 40 / 74])
    )
    text = specifications.describe_curve(summary)
    assert all(part in text for part in ("is 50% on COBRE", "99 to 100% on shuffled", "do not reach", "none of the"))


def test_sentence_follows_the_opposite_result(task):
    _, summary = summarize_results(task, [(72, 40, 40), *[(40, 40, 40)] * 3], 72)
    text = specifications.describe_curve(summary)
    assert all(part in text for part in ("is 0% on COBRE", "can reach it", "25% of the specifications"))
    assert "shuffled" not in text
