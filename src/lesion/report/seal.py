"""End a page with its checksum."""

import hashlib


def sealed(page: str) -> str:
    return f"{page}\n{_seal_line(page)}"


def _seal_line(page: str) -> str:
    """A report's last line, which tells a page as it was drawn from one that someone has edited."""
    # Line ends do not count, since Windows and git change them.
    digest = hashlib.sha256(page.replace("\r", "").encode()).hexdigest()
    return f"<!-- Drawn by lesion. SHA-256 of the above: {digest} -->\n"


def is_sealed(content: bytes) -> bool:
    text = content.decode(errors="replace").replace("\r", "")
    page = text.removesuffix("\n").rpartition("\n")[0]
    return text == f"{page}\n{_seal_line(page)}"
