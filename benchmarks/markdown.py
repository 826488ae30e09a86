"""Print results as Markdown tables, in the form of docs/benchmarks.md."""


def print_header(label: str, *headings: str) -> None:
    """Print the header of a table whose `headings` columns are right-aligned."""
    print_row(label, *headings)
    print("|---|" + "--:|" * len(headings))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
