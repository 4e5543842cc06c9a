"""The benchmark's rows, as a table."""

from typing import Any

from rich.table import Table

from kvrelay.console.tables import figures

Row = dict[str, Any]

CASE_COLUMNS = {
    "total_mib": "MiB",
    "piece_kib": "piece\nKiB",
    "placement": "placement",
    "transfers": "at\nonce",
    "clock": "from",
    "sender": "sender",
}


def table_of(rows: list[Row], small: list[Row]) -> Table:
    """`small` has the rows for one small block."""
    threads = rows[0]["nixl_threads"]
    rates = {"nixl_gbps": "NIXL", "nixl_pool_gbps": f"NIXL, {threads}\nthreads"}
    if rows[0]["socket_gbps"]:
        limits = {"socket_gbps": "one\nsocket", "sockets_gbps": f"{threads}\nsockets"}
    else:
        limits = {"copy_gbps": "copy"}
    if rows[0]["tls_gbps"]:
        limits = {"tls_gbps": "kvrelay\nwith TLS"} | limits
    usual = {"transfers": {1}, "clock": {"pull"}, "sender": {"idle"}}
    shown = [key for key in CASE_COLUMNS if {row[key] for row in rows} != usual.get(key)]
    times = (f"{r['kvrelay_ms']:.3f} ms from {r['clock']}, sender {r['sender']}" for r in small)
    table = figures(
        *(CASE_COLUMNS[key] for key in shown),
        "kvrelay",
        *(heading for name in rates.values() for heading in (name, "ratio")),
        *limits.values(),
        title=f"GB/s over {rows[0]['transport']}, bytes checked",
    )
    table.caption = f"One block of {small[0]['piece_kib']} KiB: {'; '.join(times)}"
    for row in rows:
        ours = row["kvrelay_gbps"]
        table.add_row(
            *(str(row[key]) for key in shown),
            f"{ours:.1f}",
            *(cell for key in rates for cell in _beside(ours, row[key])),
            *(f"{row[key]:.1f}" for key in limits),
        )
    return table


def _beside(ours: float, theirs: float | None) -> tuple[str, str]:
    return (f"{theirs:.1f}", f"{ours / theirs:.2f}") if theirs else ("not installed", "")
