"""The manual's examples."""

import re

from tests.support.jobs import ROOT


def examples(page, language="python"):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
