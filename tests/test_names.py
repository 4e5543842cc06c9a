"""A reader who searches the source for a class finds one."""

import re
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"


def test_no_class_name_is_defined_twice():
    source = "\n".join(file.read_text() for file in SOURCE.rglob("*.py"))
    counts = Counter(re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert counts["ClusterConfig"] == 1
    assert [name for name, count in counts.items() if count > 1] == []
