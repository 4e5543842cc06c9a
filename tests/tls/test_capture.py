import pytest

from kvrelay.testing import default_model
from tests.tls.capture import EVERYTHING, readable_on_the_wire


@pytest.mark.parametrize(("secure", "expected"), [(False, EVERYTHING), (True, set())])
def test_a_capture_holds_the_markers_only_without_tls(tmp_path, secure, expected):
    assert readable_on_the_wire(tmp_path, default_model(), secure=secure) == expected
