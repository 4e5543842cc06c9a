import json

from kvrelay.bench.coordinator import command


def test_each_measurement_runs(capsys):
    # No time at all is what a round has left after the host stalls it.
    command(seconds=0, streams=20, workers=4, as_json=True)
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["rows"][0]["router"] == "kvrelay"
    assert result["rows"][-1]["router"] == "kvrelay, in front of vLLM"
    assert all(row["requests_per_s"] > 0 for row in result["rows"])
    assert result["client_cpu_us"].keys() == {"kvrelay", "aiohttp"}
    assert result["streams"]["held"] == 20
    assert 0 < result["routing"]["routing_ms"] < result["routing"]["request_ms"]
