"""The stored results, as tables and as a chart."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median, multimode
from typing import Any

START, END = "<!-- benchmark:start -->", "<!-- benchmark:end -->"
BYTES = {"fp32": 4, "bf16": 2, "int8": 1}

Results = dict[str, dict[str, Any]]


def ratios(results: Results) -> Iterator[tuple[str, str, float, float | None]]:
    """The row, the two sides, the peer's median time over ours, and the aim. A failed check gives no ratio."""
    for name, row in results.items():
        for ours, peer, target in () if row["problem"] else row["ratios"]:
            ratio = median(row["sides"][peer]["seconds"]) / median(row["sides"][ours]["seconds"])
            yield name, f"{ours} against {peer}", ratio, target


def format_roofline_fraction(row: dict[str, Any], side: dict[str, Any], limits: dict[str, Any] | None) -> str:
    """The time that the machine's best measured rates allow, over the time taken."""
    if not row["demand"] or limits is None or limits["hardware"] != row["hardware"]:
        return ""
    best: dict[str, float] = {}
    for probe in limits["sides"].values():
        rate = 1e9 * probe["rate"][0] / min(probe["seconds"])
        best[probe["precision"]] = max(rate, best.get(probe["precision"], 0))
    if (precision := side["precision"]) not in best:
        return ""
    spent = {"matrix rate": 0.0, "bandwidth": 0.0}
    for operations, weights in row["demand"]:
        needs = {"matrix rate": operations / best[precision], "bandwidth": weights * BYTES[precision] / best["memory"]}
        spent[max(needs, key=needs.__getitem__)] += max(needs.values())
    return f"{sum(spent.values()) / median(side['seconds']):.0%} ({max(spent, key=spent.__getitem__)})"


def figure(side: dict[str, Any]) -> str:
    """The median and the range."""
    amount, unit = side["rate"] or (None, "s")
    values = sorted(side["seconds"] if amount is None else [amount / seconds for seconds in side["seconds"]])
    middle, low, high = (f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in (median(values), values[0], values[-1]))
    return f"{middle} {unit} ({f'{low} to {high}' if len(values) > 1 else 'one run'})"


def table(header: list[str], lines: list[list[str]]) -> str:
    """Markdown, without the columns that are empty throughout."""
    cache_directory = [column for column in range(len(header)) if any(line[column] for line in lines)]
    cells = [header, ["---"] * len(header), *lines]
    return (
        "\n".join("| " + " | ".join(line[column] for column in cache_directory) + " |" for line in cells)
        if lines
        else ""
    )


def markdown(results: Results, limits: dict[str, Any] | None) -> str:
    summary = [
        [
            f"`{name}`",
            sides,
            f"**{ratio:.1f}×**" if ratio >= 3 else f"**{ratio:.2f}×**",
            f"{target:g}×" if target else "",
        ]
        for name, sides, ratio, target in ratios(results)
    ]
    parts = [table(["Row", "Sides", "Speed over the peer's", "Aim"], summary)]
    machines = multimode(row["hardware"] for row in results.values())[:1]
    parts += [f"Measured on {machine}." for machine in machines]
    for name, row in results.items():
        lines = [
            [
                label + (f" ({side['setting']})" if side["setting"] else ""),
                figure(side),
                f"{side['memory'] / 1e9:.1f} GB" if name != "limits" else "",
                format_roofline_fraction(row, side, limits) if label.startswith("ours") else "",
                side["check"] or "",
            ]
            for label, side in row["sides"].items()
        ]
        remarks = [f"On {row['hardware']}."] if row["hardware"] not in machines else []
        remarks += [f"**The check failed: {row['problem']}.**"] if row["problem"] else []
        parts.append(" ".join([f"**`{name}`**: {row['title']}.", *remarks]))
        parts.append(table(["Side", "Median (range)", "Peak memory", "Share of the limit", "Check"], lines))
    return "\n\n".join(filter(None, parts))


def write_tables(results: Results, page: Path) -> bool:
    """Replace what stands between the page's markers, if it has them."""
    before, started, rest = (page.read_text(encoding="utf-8") if page.exists() else "").partition(START)
    _, ended, after = rest.partition(END)
    if started and ended:
        page.write_text(f"{before}{START}\n{markdown(results, results.get('limits'))}\n{END}{after}", encoding="utf-8")
    return bool(started and ended)


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    if not (bars := [bar for bar in ratios(results) if bar[3]]):
        return
    names, sides, values, targets = zip(*bars, strict=True)
    chart = Figure(figsize=(9, 1.2 + 0.28 * len(bars)), layout="constrained")
    axes = chart.subplots()
    labels = [f"{name}: {pair}" for name, pair in zip(names, sides, strict=True)]
    colors = ["#3b7dd8" if value >= 1 else "#d8653b" for value in values]
    axes.barh(labels, [value - 1 for value in values], left=1, color=colors)
    axes.scatter(targets, labels, marker="|", color="black", label="aim")
    figures = axes.secondary_yaxis("right")
    figures.set_ticks(range(len(bars)), [f"{value:.1f}×" for value in values])
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="our speed over the peer's", ylim=(len(bars) - 0.4, -0.6))
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5×", "1×", "2×", "5×", "10×", "20×", "50×"])
    axes.set_xlim(0.85 * min(*values, 1), 1.15 * max(*values, *targets))
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    chart.legend(loc="outside lower left", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    chart.savefig(path, dpi=110)
