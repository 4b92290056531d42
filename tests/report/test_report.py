import base64
import html
import io
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import lesion
from lesion.papers.planted import key_prompts, planted_model, word_tokenizer
from lesion.report import style
from lesion.report.style import number
from tests.report import drawing

MARKUP = "<script>alert(1)</script>"


@pytest.fixture
def no_images(monkeypatch):
    drawing.figures_as_text(monkeypatch)


def elements(page):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


def test_the_page_holds_the_finding_and_every_figure_and_needs_no_network(result):
    page = result.to_html()
    assert result.summary["finding"] in html.unescape(page)
    links = [
        value
        for _, attributes in elements(page)
        for key, value in attributes.items()
        if key in ("src", "href")
    ]
    assert all(link.startswith("data:") for link in links)
    assert sum(link.startswith("data:image/svg") for link in links) == len(result.figures()) == 5


def test_an_image_is_what_matplotlib_would_save(swept):
    """Laying a figure out beforehand saves time, and must change nothing."""
    ours, theirs = (swept.figures()["screen"] for _ in range(2))
    with style.styled():
        image = base64.b64decode(style.data_url(ours).partition(",")[2]).decode()
        theirs.savefig(expected := io.StringIO(), format="svg")
    assert image.partition("<defs>")[2] == expected.getvalue().partition("<defs>")[2] != ""


def test_a_missing_mlp_is_on_the_map_of_a_circuit_of_heads():
    saved = lesion.load_result(Path(__file__).parents[1] / "fixtures" / "format-1" / "audit")
    summary = saved.summary | {"circuit": ["L1H0"], "idle": [], "missing": ["L2MLP"]}
    (axes,) = replace(saved, summary=summary).figures()["map"].axes
    assert axes.get_xticklabels()[-1].get_text() == "MLP"
    assert tuple(axes.collections[0].get_array()[2, -1]) == to_rgb(style.ACCENT)


def test_the_maps_put_each_head_in_its_cell(result):
    settings = dict(matplotlib.rcParams)
    figure = result.figures()["maps"]
    assert isinstance(figure, Figure)
    gains = figure.axes[2].collections[0].get_array()
    assert gains[0, 3] == result.tables["scores"].set_index("unit").loc["L0H3", "gain"]
    assert gains[2, 0] is np.ma.masked
    assert dict(matplotlib.rcParams) == settings


@pytest.mark.usefixtures("no_images")
def test_users_text_stays_text():
    network, tokenizer = planted_model("L1H0"), word_tokenizer()
    network.config.name_or_path = MARKUP
    network.resize_token_embeddings(len(tokenizer) + tokenizer.add_tokens([MARKUP]), mean_resizing=False)
    prompts = [row | {"prompt": f"{MARKUP} {row['prompt']}"} for row in key_prompts(4)]
    result = lesion.find_backups(lesion.wrap(network, tokenizer), prompts, progress=False)
    result.warnings.append(f"{MARKUP} --flag{MARKUP}")
    assert f'">{html.escape(MARKUP)}</span>' in (page := result.to_html())
    assert "script" not in {tag for tag, _ in elements(page)}
    ((tag, frame),) = elements(result._repr_html_())
    assert (tag, frame["srcdoc"]) == ("iframe", page)


def test_a_sweeps_map_puts_each_unit_in_its_cell_and_draws_tokens_as_text():
    network, tokenizer = planted_model("L1H0"), word_tokenizer()
    network.resize_token_embeddings(
        len(tokenizer) + tokenizer.add_tokens([MARKUP, "$_$"]), mean_resizing=False
    )
    model, prompts = lesion.wrap(network, tokenizer), [f"{MARKUP} $_$ k{i} ?" for i in range(3)]
    result = lesion.sweep(model, prompts, units="routes", layers="1,4", progress=False)
    panel = result.figures()["map"].axes[0]
    cells, effects = panel.images[0].get_array(), result.tables["scores"].set_index("unit")["effect"]
    assert (panel.get_title("left"), cells[3, 2]) == ("Layer 1", effects["1.route@3:2"])
    assert cells[2, 3] is np.ma.masked
    assert panel.get_yticklabels()[1].get_text() == "1 “$_$”"
    assert "script" not in {tag for tag, _ in elements(result.to_html())}


@pytest.mark.usefixtures("no_images")
def test_a_sweeps_table_calls_clear_only_what_is(swept):
    scores = swept.tables["scores"].assign(clear=lambda table: table["rank"] == 2)
    page = replace(swept, tables=swept.tables | {"scores": scores}).to_html()
    assert re.findall(r"<td>(yes|no)</td><td>exact", page)[:3] == ["no", "yes", "no"]


def test_what_rounds_to_zero_has_no_sign():
    shown = [number(-1e-4), number(1e-4, "+.2f"), number(-1e-4, ".0%"), number(-0.01), number(-1e-4, ".0e")]
    assert shown == ["0.00", "0.00", "0%", "−0.01", "−1e−04"]
