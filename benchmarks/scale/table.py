"""The table that the measures print, a row at a time."""


def head() -> None:
    print("| Measure | spmdjob | Baseline | Ratio | Target |\n|---|---|---|---|---|", flush=True)


def row(measure: str, value: float, unit: str, baseline: float, of: str, target: str = "") -> None:
    """`of` says what the baseline is."""
    ratio = f"{value / baseline:.2f}" if baseline else ""
    cells = [measure, _figure(value, unit), f"{_figure(baseline, unit)}, {of}", ratio, target]
    print(f"| {' | '.join(cells)} |", flush=True)


def _figure(value: float, unit: str) -> str:
    number = f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"
    return f"{number}{'' if unit.startswith('%') else ' '}{unit}".strip()
