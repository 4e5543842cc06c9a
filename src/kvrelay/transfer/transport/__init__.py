"""Ways to read another process's memory. They take addresses and lengths, and know no tensors."""

from kvrelay.transfer.transport import cuda_ipc, nixl, tcp
from kvrelay.transfer.transport.interface import Transport
from kvrelay.transfer.transport.ucx import transport as ucx

# The best first. A library is loaded only when its transport is first used.
TRANSPORTS: dict[str, Transport] = {
    transport.name: transport
    for transport in (cuda_ipc.TRANSPORT, ucx.CMA, ucx.TRANSPORT, nixl.TRANSPORT, tcp.TRANSPORT)
}
