"""End a page with its checksum."""

import hashlib


def sealed(page: str) -> str:
    """With a last line that tells a page as it was drawn from one that someone has edited."""
    # Line ends do not count, since Windows and git change them.
    digest = hashlib.sha256(page.replace("\r", "").encode()).hexdigest()
    return f"{page}\n<!-- Drawn by lesion. SHA-256 of the above: {digest} -->\n"


def is_sealed(content: bytes) -> bool:
    text = content.decode(errors="replace").replace("\r", "")
    return text == sealed(text.removesuffix("\n").rpartition("\n")[0])
