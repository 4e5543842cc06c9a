"""Ways to read another process's memory. They take addresses and lengths, and know no tensors."""

from kvrelay.transfer.transport import cma, cuda_ipc, nixl, tcp
from kvrelay.transfer.transport.interface import Transport
from kvrelay.transfer.transport.ucx import transport as ucx

# The best first. A library is loaded only when its transport is first used.
TRANSPORTS: dict[str, Transport] = {
    module.TRANSPORT.name: module.TRANSPORT for module in (nixl, cuda_ipc, cma, ucx, tcp)
}
