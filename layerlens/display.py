"""How objects show themselves in Jupyter."""

from collections.abc import Iterable
from html import escape


def html_card(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    def line(cells: Iterable[object], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    table = line(header, "th") + "".join(line(row, "td") for row in rows)
    # The classes keep MathJax from reading a $ in a name as maths.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(title)}</p><table>{table}</table></div>'
