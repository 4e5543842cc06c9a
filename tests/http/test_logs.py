import json
import logging

import pytest

from kvrelay.core.config import ProcessConfig
from kvrelay.http.logs import configure_logging, current_request_id

HOSTILE = "one\ntwo \x1b[31m"


@pytest.fixture
def logged(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging, "captureWarnings", lambda capture: None)

    def log(log_format):
        configure_logging(ProcessConfig(log_format=log_format), "gen:1")
        token = current_request_id.set("r-7")
        logging.getLogger("kvrelay.anything").info("%s", HOSTILE)
        current_request_id.reset(token)
        return capsys.readouterr().err

    yield log
    logging.getLogger("kvrelay").setLevel(logging.NOTSET)


def test_text_from_outside_stays_on_its_line(logged):
    assert logged("text").endswith(" INFO gen:1 [r-7] one\\x0atwo \\x1b[31m\n")


def test_json_lines_carry_the_request_id(logged):
    line = json.loads(logged("json"))
    assert line.pop("time")
    assert line == {"level": "info", "process": "gen:1", "request_id": "r-7", "message": HOSTILE}
