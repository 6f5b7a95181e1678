"""The blocks that a terminal can show, on stdout."""

from collections.abc import Sequence

from rich import box, table
from rich.console import Console
from rich.text import Text

from foredraft.workbench.report.blocks import Block, Prose, Snippets, Table, printable

_PIPE_WIDTH = 200


def show(blocks: Sequence[Block]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    for block in blocks:
        if not isinstance(block, Prose | Table | Snippets):
            continue
        if block.title:
            console.print(_text(block.title, "bold"))
        if isinstance(block, Table):
            console.print(_table(block))
            lines = [block.note] if block.note else []
        elif isinstance(block, Snippets):
            for purpose, code in block.code.items():
                console.print(_text(f"{purpose}:", "dim"))
                console.print(_text(code), soft_wrap=True)  # A broken line could not be pasted.
            lines = []
        else:
            lines = list(block.lines)
        for line in lines:
            console.print(_text(line, "dim" if isinstance(block, Table) else ""))
        console.print()


def _table(block: Table) -> table.Table:
    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(block.headers):
        if index < block.labels:
            grid.add_column(_text(header), overflow="fold")
        else:  # A header may wrap, but a figure may not.
            width = max(map(len, [*header.split(), *(row[index] for row in block.rows)]))
            grid.add_column(_text(header), justify="right", width=width, overflow="fold")
    for row in block.rows:
        grid.add_row(*map(_text, row))
    return grid


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
