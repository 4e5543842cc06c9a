import json

import pytest

from kvrelay.bench import roles
from kvrelay.cli import main


def test_a_row_compares_flexible_roles_with_the_best_fixed_layout(capsys, monkeypatch):
    monkeypatch.setattr(roles, "_LEAST_REQUESTS", 1)
    monkeypatch.setattr(roles, "_REQUESTS_A_WORKER", 30)
    flags = "--load=mixed", "--workers=3", "--targets=tight", "--json"
    with pytest.raises(SystemExit) as ended:
        main(["bench", "roles", "configs/profile-8b.json", *flags])
    [row] = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (ended.value.code, row["load"], row["workers"]) == (0, "mixed", 3)
    assert 0 < row["plain"] <= row["best"]
    assert row["flexible"] > row["plain"]
