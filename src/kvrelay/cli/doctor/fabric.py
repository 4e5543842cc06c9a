"""Which UCX is loaded, and whether KV can cross hosts by RDMA."""

from collections.abc import Iterator
from pathlib import Path

from kvrelay.cli.doctor.findings import Finding
from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport import environment, nixl
from kvrelay.transfer.transport.ucx.context import context, loaded_from, usable_adapters

_MENDS = (
    "install kvrelay's `cuda` or `nixl` extra, which brings NIXL",
    "or install a UCX that is built with verbs, and set RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true",
)


def check(adapters: Path = environment.ADAPTERS) -> Iterator[Finding]:
    try:
        ucx = context()
    except TransferError as error:
        yield Finding("warning" if environment.ucx_tls_without_tcp() else "note", "UCX", str(error))
    else:
        fabrics, version = ucx.fabrics(), ".".join(map(str, ucx.lib.version))
        yield Finding("ok", "UCX", f"{version} from {loaded_from()} can use {', '.join(fabrics)}")
    present = sorted(environment.rdma_adapters(adapters))
    if used := sorted(usable_adapters(adapters)):
        yield Finding("ok", "RDMA", f"UCX can use {', '.join(used)}")
    elif present and nixl.package():
        text = f"UCX cannot use {', '.join(present)}, so the default back end tries NIXL"
        yield Finding("note", "RDMA", f"{text}: `--listen` and `--peer` show whether that works")
    elif present:
        text = f"UCX cannot use {', '.join(present)}, so KV crosses hosts over TCP"
        yield Finding("warning", "RDMA", text, _MENDS)
    else:
        yield Finding("note", "RDMA", "no adapter, so KV crosses hosts over TCP")
