"""Cheaper reports, for tests that do not look at the pictures."""

from matplotlib.text import Text

from lesion.report.seal import sealed


def figures_as_text(monkeypatch):
    """Each figure is built, and its words take the place of its image, which takes most of a page's time."""

    def words(figure):
        return " ".join(text.get_text() for text in figure.findobj(Text))

    monkeypatch.setattr("lesion.report.style.data_url", words)


def blank_pages(monkeypatch):
    monkeypatch.setattr("lesion.report.page.render", lambda _: sealed("<p>"))
