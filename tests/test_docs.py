import functools
import re
import shlex
from pathlib import Path

import pytest
from speech.sounds import tone, write
from typer.main import get_command

from foredraft import LLM, Result, Stats, cli
from foredraft.api.llm import twin
from foredraft.options.checks import RequestOptions

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
REFERENCE = PAGES[ROOT / "docs/reference.md"]
COMMANDS = get_command(cli.app).commands
OPTIONS = [option for each in COMMANDS.values() for option in each.params]
FLAGS = {name for option in OPTIONS for name in (*option.opts, *option.secondary_opts)}
OTHER_ENGINES = {"llama.cpp", "Ollama", "vLLM", "transformers"}
# The examples run as they stand, but on smaller models and for fewer tokens.
SMALLER = {
    "SmolLM2-1.7B": "SmolLM2-135M",
    "whisper-small": "whisper-tiny",
    "max_tokens=32": "max_tokens=8",
    "max_tokens=24": "max_tokens=8",
    "max_new_tokens=40": "max_new_tokens=8",
}


def blocks(language):
    return [
        pytest.param(block, id=f"{page.name}-{number}")
        for page, text in PAGES.items()
        for number, block in enumerate(re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M))
        if "OpenAI(" not in block  # It needs a server, and runs with that one's tests.
    ]


def flags_in_tables(text):
    """Without those in a column that is headed by another engine's name."""
    flags = set()
    for table in re.findall(r"(?:^\|.*\n)+", text, re.M):
        header, *rows = (re.split(r"(?<!\\)\|", line) for line in table.splitlines())
        for row in rows:
            ours = (c for h, c in zip(header, row, strict=True) if h.strip() not in OTHER_ENGINES)
            flags.update(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", " ".join(ours)))
    return flags


@pytest.fixture(scope="module")
def load_once(target):
    """Examples that name only a model share its weights. The others get a tiny model."""
    load = functools.cache(LLM)
    return lambda name, **options: LLM(target, **options) if options else twin(load(name))


@pytest.mark.parametrize("example", blocks("python"))
def test_a_python_example_runs(example, load_once, target, tmp_path, monkeypatch):
    monkeypatch.setattr("foredraft.LLM", load_once)
    monkeypatch.chdir(tmp_path)
    if "talk.mp3" in example:
        write(tmp_path / "talk.mp3", tone(1), codec="libmp3lame")
    for large, small in SMALLER.items():
        example = example.replace(large, small)
    if "from_pretrained" in example:
        example = re.sub(r"HuggingFaceTB/[\w.-]+", str(target), example)
    exec(example, {})


def test_every_command_in_the_manual_is_understood():
    text = "".join(block.values[0] for block in blocks("sh")).replace("\\\n", " ")
    lines = re.findall(r"^(?:scripts/)?foredraft (.*)", text, re.M)
    assert {line.split()[0] for line in lines} == set(COMMANDS)
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        COMMANDS[name].make_context(name, arguments)


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_every_flag_is_documented(command):
    flags = {name for option in command.params for name in option.opts if name.startswith("--")}
    assert flags
    assert flags <= set(re.findall(r"--[a-z-]+", "".join(PAGES.values())))


def test_every_flag_in_a_table_exists():
    named = {page.name: flags_in_tables(text) for page, text in PAGES.items()}
    del named["performance.md"], named["architecture.md"]  # They name other programs' flags.
    assert "--gamma" in named["migrating.md"]
    assert {name: unknown for name, flags in named.items() if (unknown := flags - FLAGS)} == {}


def test_every_option_and_figure_is_documented():
    names = {
        *Stats.__dataclass_fields__,
        *Result.__dataclass_fields__,
        *RequestOptions.__annotations__,
    }
    assert names <= {name.replace("-", "_") for name in re.findall(r"[`.]-*([\w-]+)", REFERENCE)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in {
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            }
