import base64
import csv
import io
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from foredraft import ForedraftError
from foredraft.workbench.report import blocks, charts, files, page, terminal

TEXT = '_<script>"$\\frac$[b]{{ 7*7 }}\x1b[2J\ud800漢'
SHOWN = '_<script>"$\\frac$[b]{{ 7*7 }}\\x1b[2J\\ud800漢'
BLOCKS = [
    blocks.Prose(TEXT, [TEXT]),
    blocks.Table(TEXT, [TEXT], [[TEXT]], TEXT),
    blocks.Facts(TEXT, {TEXT: TEXT}),
    blocks.Snippets(TEXT, {TEXT: TEXT}),
    blocks.Chart(TEXT, "x", [blocks.Series(TEXT, [blocks.Point(0, 2, (1, 3))])], [TEXT]),
    blocks.Samples(TEXT, [blocks.Sample(TEXT, TEXT, [(TEXT, "guess")])]),
]


def test_text_stays_text_in_the_page_and_its_charts():
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(page.html("Title", BLOCKS).encode().decode())
    assert texts.count(SHOWN) == 17
    assert not {tag for tag, _ in tags} & {"script", "link"}
    (source,) = [attributes["src"] for _, attributes in tags if "src" in attributes]
    chart = ElementTree.fromstring(
        base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
    )
    drawn = "".join("".join(chart.itertext()).split())
    assert drawn.count(SHOWN.replace(" ", "")) == 2


def test_text_stays_text_in_the_terminal(capsys):
    terminal.show(BLOCKS)
    assert capsys.readouterr().out.count(SHOWN) == 9


def test_no_cell_is_a_formula():
    texts = ["=1+1", "+1", "-1", "@A1", "\t=1", 'a,"b"\nc']
    written = files.as_csv([{"task": text, "loss": -1.5} for text in texts])
    _, *rows = csv.reader(io.StringIO(written))
    assert [task for task, _ in rows] == [*(f"'{text}" for text in texts[:-1]), texts[-1]]
    assert {loss for _, loss in rows} == {"-1.5"}


@pytest.mark.parametrize(
    ("names", "force", "message"),
    [
        (["taken"], False, "exists.*--force"),
        (["."], True, "is a folder"),
        (["missing/new"], False, "cannot be written"),
        (["x" * 300], False, "cannot be written"),
        (["new", "new"], False, "named twice"),
        (["prompts"], True, "named twice"),
    ],
)
def test_a_bad_path_is_refused_and_nothing_is_touched(tmp_path, names, force, message):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(ForedraftError, match=message):
        files.require_writable([tmp_path / name for name in names], force, tmp_path / "prompts")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("taken", "mine")]


@pytest.mark.parametrize("groups", [(), ("task",)], ids=["curves", "bars"])
@pytest.mark.parametrize("high", [1.3, 2.5, 3.7, 148.0])
def test_an_error_bar_is_drawn_whole(monkeypatch, groups, high):
    drawn = []
    monkeypatch.setattr(charts.Figure, "savefig", lambda figure, *a, **k: drawn.extend(figure.axes))
    series = blocks.Series("s", [blocks.Point(0, 1.2, (0.1, high))])
    charts.svg(blocks.Chart("title", "axis", [series], groups))
    assert (drawn[0].get_xlim() if groups else drawn[0].get_ylim())[1] > high
