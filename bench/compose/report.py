"""The results as a table, as JSON and as a plot."""

import itertools
import json

from bench.compose.scenarios import LIMITED, LINK_BITS_PER_S

HEADER = f"{'scenario':<10}{'case':<20}{'variant':<13}{'seconds':>8}{'MB/s':>8}  notes"
COLOURS = {"lz4": "tab:blue", "auto": "tab:green", "killed": "tab:red", "relayed": "tab:orange"}


def _megabytes_per_s(result):
    return result.size_bytes / result.seconds / 1e6


def row(scenario, result):
    notes = []
    if (wire_bytes := result.facts.get("wire_bytes")) and result.variant in ("lz4", "auto"):
        notes.append(f"{wire_bytes / result.size_bytes:.0%} of its size on the wire")
    if "maps_recomputed" in result.facts:
        notes.append(f"{result.facts['maps_recomputed']} maps written again")
    names = f"{scenario:<10}{result.case:<20}{result.variant:<13}"
    figures = f"{result.seconds:>8.3f}{_megabytes_per_s(result):>8.0f}"
    return f"{names}{figures}  {', '.join(notes)}".rstrip()


def ratios(results):
    """How compression fared, in the cases that have run."""
    cases, found = {}, {}
    for result in itertools.chain(*results.values()):
        cases.setdefault(result.case, {})[result.variant] = _megabytes_per_s(result)
    if rates := cases.get(case := f"noise, {LIMITED}"):
        found[f"{case}: auto to the link's rate"] = rates["auto"] * 8e6 / LINK_BITS_PER_S
    if rates := cases.get(case := f"tokens, {LIMITED}"):
        found[f"{case}: lz4 to none"] = rates["lz4"] / rates["none"]
    for case, rates in cases.items():
        if "auto" in rates:
            better = max(rates["none"], rates["lz4"])
            found[f"{case}: auto to the better one"] = rates["auto"] / better
    return found


def save_json(path, setup, results):
    rows = [
        {"scenario": scenario, **vars(result), "seconds": result.seconds}
        for scenario, found in results.items()
        for result in found
    ]
    content = {"setup": setup, "results": rows, "ratios": ratios(results)}
    path.write_text(json.dumps(content, indent=2) + "\n")


def save_plot(path, setup, results):
    """A bar for each median, and a dot for each run."""
    from matplotlib.figure import Figure  # slow to import, and not needed by a run that fails

    heights = [len(found) + 1 for found in results.values()]
    figure = Figure(figsize=(8, 1 + 0.24 * sum(heights) + 0.3 * len(results)), layout="constrained")
    grid = figure.subplots(len(results), squeeze=False, height_ratios=heights)
    for axes, (title, found) in zip(grid[:, 0], results.items(), strict=True):
        _draw(axes, title, found)
    figure.suptitle(f"MB/s of verified data, with {setup['nodes']} nodes on {setup['cores']} cores")
    figure.savefig(path, dpi=100)


def _draw(axes, title, results):
    changes = (a.case != b.case for a, b in itertools.pairwise(results))
    places = [0, *itertools.accumulate(1 + 0.5 * is_new_case for is_new_case in changes)]
    colours = [COLOURS.get(result.variant, "tab:gray") for result in results]
    axes.barh(places, list(map(_megabytes_per_s, results)), color=colours)
    for place, result in zip(places, results, strict=True):
        rates = [result.size_bytes / seconds / 1e6 for seconds in result.runs_s]
        axes.plot(rates, [place] * len(rates), "k.", markersize=3)
    if title == "limited":
        axes.axvline(LINK_BITS_PER_S / 8e6, color="black", linestyle=":")
    axes.set_yticks(places, [f"{r.case}: {r.variant}".removesuffix(": ") for r in results])
    axes.set_title(title, loc="left", fontweight="bold")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
