"""One HTML file that needs no network and runs no script."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from foredraft.workbench.report.blocks import Block, Prose, printable
from foredraft.workbench.report.charts import svg


def html(title: str, blocks: Sequence[Block]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.filters["image"] = lambda chart: b64encode(svg(chart)).decode()
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    ordered = sorted(
        blocks, key=lambda block: not (isinstance(block, Prose) and block.first_on_page)
    )
    return printable(template.render(title=title, blocks=ordered))
