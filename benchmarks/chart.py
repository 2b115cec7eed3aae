"""Draws docs/performance.svg from the ratios in docs/performance.md."""

import html
import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| ([^|]+) \|[^|]+\| \*\*([\d.]+) × ([^|*]+)\*\*", re.M)
LEFT, WIDTH, STEP = 400, 300, 26

if __name__ == "__main__":
    rows = ROW.findall((DOCS / "performance.md").read_text(encoding="utf-8"))
    unit, height = WIDTH / max(float(ratio) for _, ratio, _ in rows), STEP * (len(rows) + 2)
    parts = [
        '<rect width="100%" height="100%" fill="white"/><text x="10" y="22" font-weight="bold">'
        "Times faster than the peer; the line is parity</text>"
    ]
    for number, (work, ratio, peer) in enumerate(rows, 2):
        y, length = STEP * number, float(ratio) * unit
        parts += [
            f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{html.escape(work)}</text>',
            f'<rect x="{LEFT}" y="{y - 13}" width="{length:.0f}" height="17" fill="#3b6ea5"/>',
            f'<text x="{LEFT + length + 6:.0f}" y="{y}">{ratio} × {html.escape(peer)}</text>',
        ]
    parts.append(f'<path d="M{LEFT + unit:.0f} 34V{height - 14}" stroke="black"/>')
    size = f'width="{LEFT + WIDTH + 150}" height="{height}" font-family="sans-serif" font-size="13"'
    svg = "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
    (DOCS / "performance.svg").write_text(svg, encoding="utf-8")
