"""A sending rank: it opens its memory to each receiving rank that asks, as far as its terms allow.

Its threads know nothing of leases. A read of blocks that have gone to another owner succeeds, and
the receiver finds that out from the lease's word.
"""

import contextlib
import secrets
from collections.abc import Iterator

from kvrelay.core.config import TlsConfig
from kvrelay.core.errors import TransferError
from kvrelay.kernels.checksum import Summer
from kvrelay.transfer.data import requests
from kvrelay.transfer.data.choice import allowed_transports
from kvrelay.transfer.data.device import enter_device, side_stream
from kvrelay.transfer.data.sample import Sample, pattern
from kvrelay.transfer.data.staging import GPU_CHECKSUM_BYTES, Slot, excerpt_of
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.protocol.messages import Terms
from kvrelay.transfer.transport import TRANSPORTS, environment, tcp
from kvrelay.transfer.transport.interface import Exposure, Region, Regions


class PoolServer(tcp.TcpServer):
    def __init__(
        self,
        pool: Pool,
        terms: Terms,
        host: str,
        ports: range,
        words: Region | None,
        tls: TlsConfig | None = None,
    ) -> None:
        sample, seed = Sample(pool), secrets.token_bytes(16)
        sample.write(pattern(seed))
        pool, tables = sample.pool, [words] if words else []
        super().__init__(
            lambda: _Session(pool, terms, tables, tls), environment.data_hosts(host), ports, tls
        )
        allowed = allowed_transports(terms, tls)
        self.description = requests.SenderRank(
            port=self.address,
            host_id=environment.host_id(),
            device=pool.device.type,
            groups=[group.addressing for group in pool.groups],
            seed=seed,
            transports=[transport.name for transport in allowed],
            rdma=[transport.name for transport in allowed if transport.reaches_adapter()],
            words=words.address if words else 0,
        )


class _Session(tcp.Session):
    def __init__(
        self, pool: Pool, terms: Terms, tables: list[Region], tls: TlsConfig | None
    ) -> None:
        super().__init__(tables)
        enter_device(pool.device)
        self._pool, self._terms, self._tables, self._tls = pool, terms, tables, tls
        self._summer = Summer(side_stream(pool.device))
        self._slot: Slot | None = None
        self._exposure: Exposure | None = None

    def handle(self, request: bytes) -> bytes | Iterator[memoryview]:
        match requests.decode(request):
            case requests.Expose() as expose:
                return requests.encode(self._expose(expose))
            case requests.Pack(half, now, following) if self._slot:
                if now:
                    self._slot.gathering(half, now)()
                self._slot.wait()
                if following:
                    self._slot.gathering(1 - half, following)()
                return b""
            case requests.Stream(selections) if self._slot and not self._exposure:
                return self._slot.stream(selections)
            case requests.Checksum(selection):
                most = self._terms.staging_bytes if self._pool.gpu is None else GPU_CHECKSUM_BYTES
                checksum = self._summer.begin(excerpt_of(self._pool, selection, most))
                return requests.encode(checksum())
        raise TransferError("there is no slot to pack into")

    def close(self) -> None:
        self.regions = Regions(self._tables)
        if self._exposure:
            with contextlib.closing(self._exposure):
                self._exposure = None
        if self._slot:
            self._slot.wait()
            self._slot = None

    def _expose(self, expose: requests.Expose) -> requests.Exposed:
        self.close()
        transport = TRANSPORTS.get(expose.transport)
        if transport is None or transport not in allowed_transports(self._terms, self._tls):
            raise TransferError(f"the sender does not allow {expose.transport}")
        if expose.pool and transport.one_sided and not self._terms.allow_mapped_reads:
            raise TransferError("the sender's allow_mapped_reads is false")
        if 2 * expose.slot_bytes > self._terms.staging_bytes:
            raise TransferError("the slot is larger than the sender's staging_mib")
        regions = list(self._tables) if "cpu" in transport.memory else []
        if expose.pool and self._pool.device.type in transport.memory:
            regions += self._pool.regions
        if expose.slot_bytes:
            self._slot = Slot(self._pool, transport, expose.slot_bytes)
            regions.append(self._slot.region)
        if transport.one_sided:
            self._exposure = transport.expose(regions)
        else:
            self.regions = Regions(regions)
        descriptor = self._exposure.descriptor if self._exposure else b""
        return requests.Exposed(descriptor, self._slot.region.address if self._slot else 0)
