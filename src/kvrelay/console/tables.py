"""Tables of figures, and the console that prints them."""

from rich import box
from rich.console import Console
from rich.table import Column, Table


def figures(names: str, *headings: str, title: str | None = None) -> Table:
    """Its first column names each row. A figure that does not fit is folded, and never cut."""
    columns = (Column(heading, justify="right", overflow="fold") for heading in headings)
    first = Column(names, no_wrap=True)
    return Table(
        first, *columns, title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )


def plain_console(width: int | None = None) -> Console:
    """It prints text as it is, since that may be a user's or a model's."""
    return Console(markup=False, highlight=False, emoji=False, width=width)
