"""A UCX worker. Each exposure and each connection has its own, so it can be destroyed alone."""

import ctypes
import select
from ctypes import byref, c_int, c_void_p

from kvrelay.transfer.transport.interface import STOP_POLL_SECONDS
from kvrelay.transfer.transport.ucx import binding as ucp
from kvrelay.transfer.transport.ucx.context import Context


class UcxWorker:
    """One thread at a time may use it, but any may call `wake`."""

    def __init__(self, context: Context) -> None:
        self._lib, self.handle, descriptor = context.lib, c_void_p(), c_int()
        params = ucp.WorkerParams(
            ucp.UCP_WORKER_PARAM_FIELD_THREAD_MODE, ucp.UCS_THREAD_MODE_SERIALIZED
        )
        status = self._lib.ucp_worker_create(context.handle, byref(params), byref(self.handle))
        self._lib.check(status, "create a worker")
        self._lib.check(self._lib.ucp_worker_get_efd(self.handle, byref(descriptor)), "wait")
        self._events = select.poll()
        self._events.register(descriptor.value, select.POLLIN)

    def address(self) -> bytes:
        found = ucp.WorkerAttributes(ucp.UCP_WORKER_ATTR_FIELD_ADDRESS)
        self._lib.check(self._lib.ucp_worker_query(self.handle, byref(found)), "name a worker")
        address = ctypes.string_at(found.address, found.address_length)
        self._lib.ucp_worker_release_address(self.handle, found.address)
        return address

    def progress(self, longest_sleep: float = STOP_POLL_SECONDS) -> None:
        """Do what there is to do, or sleep until there may be something."""
        if not (
            self._lib.ucp_worker_progress(self.handle) or self._lib.ucp_worker_arm(self.handle)
        ):
            self._events.poll(1000 * longest_sleep)

    def wake(self) -> None:
        self._lib.ucp_worker_signal(self.handle)

    def drain(self) -> None:
        """Make the copies that are queued. UCX aborts if a worker is closed with one."""
        while self._lib.ucp_worker_progress(self.handle):
            pass

    def close(self) -> None:
        """After this, neither UCX nor a network card reads or writes for any of its requests."""
        self._lib.ucp_worker_destroy(self.handle)
