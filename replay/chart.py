"""Results as a picture: where the input tokens went, and what they cost."""

from collections.abc import Sequence
from textwrap import fill

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .report import causes_seen, cost_shares, headline, label, spaced
from .simulate import ReplayResult
from .trace import Trace

# Grey where no cache could have helped, warm where another setting would.
_COLORS = {
    "complete": "#555555",
    "new": "#dddddd",
    "diverged": "#aaaaaa",
    "expired": "#e69f00",
    "evicted": "#d55e00",
    "below_minimum": "#cc79a7",
    "other_instance": "#f0e442",
    "too_large": "#7b2d26",
}


def draw(trace: Trace, results: Sequence[ReplayResult]) -> Figure:
    figure = Figure(figsize=(12, 2.4 + 0.45 * len(results)), dpi=120, layout="constrained")
    figure.suptitle(headline(trace, results), parse_math=False)
    tokens, costs = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    rows = np.arange(len(results))

    left = np.array([result.hit_rate for result in results])
    tokens.barh(rows, left, color="#56b4e9", label="cached")
    for cause in reversed(causes_seen(results)):
        share = np.array([result.lost[cause] / result.usage.prompt_tokens for result in results])
        tokens.barh(rows, share, left=left, color=_COLORS[cause], label=spaced(cause))
        left = left + share
    tokens.set_yticks(rows, [fill(label(result.setting), 36) for result in results])
    rates = tokens.secondary_yaxis("right")
    rates.set_yticks(rows, [f"{result.hit_rate:.1%} hit" for result in results])
    tokens.set(xlim=(0, 1), ylim=(len(results) - 0.5, -0.5), xlabel="Input tokens")

    for index, name in enumerate(results[0].input_cost):
        shares = [cost_shares(result)[name] for result in results]
        costs.plot(shares, rows, "osD^"[index % 4], fillstyle="none", label=spaced(name))
    costs.axvline(1, color="#555555", linewidth=0.8)
    costs.set_xlim(left=0)
    costs.set_xlabel("Cost of the input, against no cache")
    costs.grid(color="#eeeeee")

    for axes, columns in ((tokens, 3), (costs, 2)):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, fontsize=9, columnspacing=1)
    return figure
