"""Every saved kind of result, redrawn and loaded in a real browser."""

import os
import shutil
from pathlib import Path

import pytest

import lesion
from lesion.report import page
from tests.report import chromium

SAVED = sorted(
    path.parent for path in (Path(__file__).parents[1] / "fixtures").glob("format-*/*/result.json")
)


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
def test_a_redrawn_report_loads_offline_without_errors_and_fits_a_phone(folder, tab, cli, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "result")
    assert cli("report", copy)[0] == 0
    assert tab.load(copy / "report.html", width=400) == ([], [])
    assert lesion.load_result(copy).summary["finding"] in tab.evaluate("document.body.innerText")
    assert tab.evaluate("[...document.images].filter(image => !image.naturalWidth || !image.alt).length") == 0
    assert tab.evaluate("document.documentElement.scrollWidth") <= 400


def test_the_browser_notices_a_page_that_is_not_whole(tab, tmp_path):
    (tmp_path / "page.html").write_text('<!doctype html><img src="lost.png"><script>unknown()</script>')
    requests, console = tab.load(tmp_path / "page.html")
    assert requests == [(tmp_path / "lost.png").as_uri()]
    assert "ERR_FILE_NOT_FOUND" in str(console)
    assert "unknown is not defined" in str(console)
