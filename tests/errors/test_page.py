"""docs/errors.md shows the table as it is."""

import re

from harness.servers import ROOT
from recloser._errors.known_errors.table import TABLE


def line_for(row):
    def listed(names):
        return ", ".join(f"`{name}`" for name in names)

    reader = row.reader and re.split("[,.]", row.reader.__doc__)[0]
    cells = [
        ", ".join(row.libraries) or "any",
        listed(row.classes) or "any",
        f"{reader}: {listed(row.codes)}" if reader else "",
        row.meaning.value if row.meaning else "as the driver's error inside, if that is known",
    ]
    return f"| {' | '.join(cells)} |"


def test_the_page_has_every_row_in_order():
    page = (ROOT / "docs/errors.md").read_text()
    shown = page.partition("| With | Means |\n")[2].partition("\n\n")[0].splitlines()[1:]
    lines = [line_for(row) for row in TABLE]
    assert shown == lines, "\n".join(["The page lacks:", *(x for x in lines if x not in shown)])
