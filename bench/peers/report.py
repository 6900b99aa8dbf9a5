"""The results against their targets, as a Markdown table and as a chart."""

import statistics
from dataclasses import dataclass

from bench.peers.cases import OURS, Target, cases


@dataclass(frozen=True)
class Row:
    target: Target
    ours: float | None  # from the turns that it took with the best rival
    rivals: dict[str, float]  # the best first
    is_whole: bool  # every rival has run

    @property
    def ratio(self):
        best = min(self.rivals.values(), default=None)
        return best / self.ours if best and self.ours else None

    @property
    def verdict(self):
        if not (self.ratio and self.is_whole):
            return ""
        return "yes" if self.ratio >= self.target.ratio else "no"


def median(runs, unit):
    return statistics.median(run[unit] for run in runs)


def _row(target, peers, duels):
    names = peers if target.rivals is None else target.rivals
    found = {n: duel for duel in duels for n in names if n in duel}
    ranked = sorted(found, key=lambda name: median(found[name][name], target.unit))
    rivals = {name: median(found[name][name], target.unit) for name in ranked}
    runs = (found[ranked[0]] if ranked else duels[0]).get(OURS)
    if target.limit:
        rivals["limit"] = target.limit
    return Row(target, runs and median(runs, target.unit), rivals, len(found) == len(names))


def rows(results):
    for name in filter(results.__contains__, cases()):
        case = cases(results[name]["scale"])[name]
        peers = [each for each in case.contenders if each != OURS]
        yield from (_row(target, peers, results[name]["duels"]) for target in case.targets)


def written(figure, unit):
    if unit.startswith("s") and figure < 0.01:
        figure, unit = figure * 1e6, f"µ{unit}"
    return f"{figure:,.{0 if figure >= 100 else 1 if figure >= 10 else 2}f} {unit}"


def table(results):
    lines = [["case", OURS, "peers", "best peer / ours", "target", "met"], ["---"] * 6]
    for row in rows(results):
        unit = row.target.unit.removesuffix(" a block")
        lines.append(
            [
                row.target.what,
                written(row.ours, unit) if row.ours else "",
                ", ".join(f"{name} {written(value, unit)}" for name, value in row.rivals.items()),
                f"{row.ratio:.2f}" if row.ratio else "",
                f"≥ {row.target.ratio:.2g}",
                row.verdict,
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def save_chart(path, results):
    """A bar from a tie to each ratio, and a mark at its target."""
    import matplotlib
    from matplotlib.figure import Figure

    shown = [row for row in rows(results) if row.ratio]
    ratios, targets = [row.ratio for row in shown], [row.target.ratio for row in shown]
    figure = Figure(figsize=(9, 1.2 + 0.32 * len(shown)), layout="constrained")
    axes, places = figure.subplots(), range(len(shown))
    for verdict, colour, label in (
        ("yes", "tab:blue", "target met"),
        ("no", "tab:orange", "target missed"),
        ("", "tab:gray", "not all peers ran"),
    ):
        if these := [n for n in places if shown[n].verdict == verdict]:
            axes.barh(these, [ratios[n] - 1 for n in these], 0.6, 1, color=colour, label=label)
    axes.plot(targets, places, "k|", markersize=15, markeredgewidth=2, label="target")
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(min(1, *ratios, *targets) / 1.3, max(1, *ratios, *targets) * 1.3)
    axes.minorticks_off()
    axes.set_xlabel("the best peer's figure divided by ours: right of 1, shuffled is better")
    axes.set_yticks(places, [row.target.what for row in shown])
    axes.invert_yaxis()
    beside = axes.secondary_yaxis("right")
    beside.set_yticks(places, [f"{row.ratio:.2f}  {next(iter(row.rivals))}" for row in shown])
    for each in (axes, beside):
        each.tick_params(axis="y", length=0)
        each.spines[["top", "left", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None})
