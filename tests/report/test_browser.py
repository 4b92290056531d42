"""Every saved kind of result, redrawn and loaded in a real browser."""

import os
import shutil
from pathlib import Path

import pytest

import lesion
from lesion.report import page, style
from tests.report import chromium

SAVED = sorted(
    path.parent for path in (Path(__file__).parents[1] / "fixtures").glob("format-*/*/result.json")
)

# The text that is cut off: by its figure, by the window, or by its box. Only plain tables may scroll.
CLIPPED = """(() => {
  const outside = (inner, outer) => {
    const [a, b] = [inner, outer].map(node => node.getBoundingClientRect());
    const over = Math.max(b.left - a.left, a.right - b.right, b.top - a.top, a.bottom - b.bottom);
    return a.width > 0 && b.width > 0 && over > 1;
  };
  document.querySelectorAll('details').forEach(details => details.open = true);
  const found = [];
  for (const node of document.querySelectorAll('body *:not(svg *)')) {
    const scrolls = getComputedStyle(node).overflowX == 'auto' && !node.querySelector('img, svg, .checks');
    if (!scrolls && node.clientWidth && node.scrollWidth > node.clientWidth + 1) found.push(node.textContent);
  }
  if (document.documentElement.scrollWidth > innerWidth) found.push('the page');
  for (const image of [...document.images]) {
    image.outerHTML = `<div>${atob(image.src.split(',')[1]).replace(/^[^]*?<svg/, '<svg')}</div>`;
  }
  // matplotlib draws a label as a group of paths, with its text in a comment.
  for (const label of document.querySelectorAll('svg text, svg g[id^=text_]')) {
    if (outside(label, label.ownerSVGElement)) found.push(label.innerHTML.trim().slice(0, 60));
  }
  return found;
})()"""


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not (program := chromium.find()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "Install Chromium, or set CHROMIUM to its path."
        )
    with chromium.opened(program, tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def test_every_kind_of_result_has_a_fixture():
    assert {lesion.load_result(folder).kind for folder in SAVED} == set(page.KINDS)


@pytest.mark.parametrize("folder", SAVED, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_redrawn_report_is_whole_and_offline_on_a_laptop_and_a_phone(folder, tab, cli, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "result")
    assert cli("report", copy)[0] == 0
    for width in (1366, 375):
        assert tab.load(copy / "report.html", width=width) == ([], [])
        assert lesion.load_result(copy).summary["finding"] in tab.evaluate("document.body.innerText")
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth && image.alt)")
        assert tab.evaluate(CLIPPED) == []


def test_the_browser_notices_a_page_that_is_not_whole(tab, tmp_path):
    (tmp_path / "page.html").write_text('<!doctype html><img src="lost.png"><script>unknown()</script>')
    requests, console = tab.load(tmp_path / "page.html")
    assert requests == [(tmp_path / "lost.png").as_uri()]
    assert "ERR_FILE_NOT_FOUND" in str(console)
    assert "unknown is not defined" in str(console)


def test_the_browser_notices_clipped_text(tab, tmp_path):
    with style.styled():
        figure, (axes,) = style.panels(2)
        axes.set_title("Fits")
        figure.text(0.99, 0.5, "Runs over")
        image = f'<img width="300" src="{style.data_url(figure)}">'
    box = '<p style="width: 9px; overflow: hidden">Hidden</p>'
    (tmp_path / "page.html").write_text(f'<!doctype html>{image}{box}<p style="width: 400px">Wide</p>')
    tab.load(tmp_path / "page.html", width=375)
    hidden, wide, label = tab.evaluate(CLIPPED)
    assert (hidden, wide) == ("Hidden", "the page")
    assert "Runs over" in label
