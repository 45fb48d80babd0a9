"""MkDocs hooks that adapt the manual's pages to the site."""

import re

LINK_OUTSIDE_DOCS = re.compile(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)")


def on_page_markdown(markdown: str, **_: object) -> str:
    """Replace each link to a file outside docs/ with its text, and show the path as a tooltip.

    Such links work in the repository, but their files are not part of the site.
    """
    return LINK_OUTSIDE_DOCS.sub(r'<abbr title="\2 in the repository">\1</abbr>', markdown)
