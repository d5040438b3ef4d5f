"""Markdown tables in the form of docs/benchmarks.md, printed a row at a time."""


def head(*titles: str) -> None:
    row(*titles)
    print("|---" * len(titles) + "|", flush=True)


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def seconds(value: float) -> str:
    return f"{value:.2f} s"


def ratio(value: float, baseline: float) -> str:
    return f"{value / baseline:.2f}\N{MULTIPLICATION SIGN}"
