"""Memory with known contents, exposed by a peer that a test can freeze or kill. No torch."""

import multiprocessing
import os
import signal

import numpy as np

from kvrelay.transfer.transport import TRANSPORTS
from kvrelay.transfer.transport.interface import Region
from tests.transports import fake

# An emulated network card moves a few megabytes a second.
REGION_BYTES = int(os.environ.get("KVRELAY_TEST_REGION_KIB", 8 << 10)) << 10
REGIONS = 2


def contents(region):
    """No two words are alike, within a region or between two."""
    words = np.arange(REGION_BYTES // 8, dtype=np.int64)
    return (words * 0x2545F4914F6CDD1D + region).view(np.uint8)


class Buffer:
    """Bytes on the host or the GPU."""

    def __init__(self, device, values):
        self._gpu = 0 if device == "cuda" else None
        if self._gpu is None:
            self._array, address = values, values.ctypes.data
        else:
            import cupy

            self._array = cupy.asarray(values)
            address = self._array.data.ptr
        self.region = Region(address, values.nbytes, self._gpu)
        self._wait()

    def fill(self, value):
        self._array.fill(value)
        self._wait()

    def values(self):
        return self._array if self._gpu is None else self._array.get()

    def _wait(self):
        if self._gpu is not None:
            self._array.device.synchronize()


def enter(device):
    """Make CUDA's context current on this thread."""
    if device == "cuda":
        import cupy

        cupy.cuda.runtime.free(0)


class ProcessPeer:
    def __init__(self, name, device):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, name, device), daemon=True)
        self._process.start()
        theirs.close()
        self.transport, self.regions = TRANSPORTS[name], self._pipe.recv()

    def expose(self):
        return self._ask("expose")

    def close_exposures(self):
        self._ask("close")

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        os.kill(self._process.pid, signal.SIGCONT)
        self._ask("nothing")

    def kill(self):
        self._process.kill()
        self._process.join()

    def _ask(self, request):
        self._pipe.send(request)
        return self._pipe.recv()


def _serve(pipe, name, device):
    buffers, exposures = [Buffer(device, contents(index)) for index in range(REGIONS)], []
    pipe.send(regions := [buffer.region for buffer in buffers])
    while True:
        request = pipe.recv()
        if request == "expose":
            exposures.append(TRANSPORTS[name].expose(regions))
        while request == "close" and exposures:
            exposures.pop().close()
        pipe.send(exposures and exposures[-1].descriptor)


class FakePeer:
    transport = fake.TRANSPORT

    def __init__(self):
        self._buffers = [Buffer("cpu", contents(index)) for index in range(REGIONS)]
        self.regions, self._exposures = [buffer.region for buffer in self._buffers], []

    def expose(self):
        self._exposures.append(self.transport.expose(self.regions))
        return self._exposures[-1].descriptor

    def close_exposures(self):
        for exposure in self._exposures:
            exposure.close()

    kill = close_exposures

    def freeze(self, frozen=True):
        for exposure in self._exposures:
            exposure.frozen = frozen

    def thaw(self):
        self.freeze(False)
