"""End a page with its checksum."""

from lesion.results.earlier import seal_line


def sealed(page: str) -> str:
    return f"{page}\n{seal_line(page)}"
