"""Starts processes that cannot outlive this one, and starts them quickly.

One small server process is the parent of them all. It kills them when its socket closes, which
happens however its owner ends. Importing torch and transformers takes seconds, so it can import
them once and fork. It never runs a model, CUDA or UCX itself, which is what makes forking safe.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import io
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import msgspec

_PRELOAD = (
    "kvrelay.cli",
    "kvrelay.coordinator",
    "kvrelay.builtin.engine.engine",
    "kvrelay.builtin.model.runner",
    "kvrelay.transfer.transceiver",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "zmq.asyncio",
)
_MAX_JOB_BYTES = 1 << 20
_PR_SET_PDEATHSIG = 1


class _Program(msgspec.Struct):
    function: str | None  # "module:name", to call in a fork; None to execute `arguments`
    arguments: list[Any]
    env: dict[str, str]
    cwd: str


class Process:
    """A child of the launcher, and the leader of its own process group."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel  # brings the pid, and later the exit code
        self._lock = threading.Lock()
        self._exit_code: int | None = None
        self.pid = int(channel.recv(32))

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit code (minus the signal, if one ended it), or None if it is still running."""
        with self._lock:
            if self._exit_code is None:
                self._channel.settimeout(timeout)
                with contextlib.suppress(TimeoutError, BlockingIOError):
                    self._exit_code = int(self._channel.recv(32) or -signal.SIGKILL)
                    self._channel.close()
            return self._exit_code

    @property
    def running(self) -> bool:
        return self.wait(0) is None

    def signal(self, number: signal.Signals) -> None:
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def execute(argv: Sequence[str], *, env: Mapping[str, str], output: int) -> Process:
    """Run a program, with both of its output streams on the descriptor `output`."""
    return _submit(_Program(None, list(argv), dict(env), os.getcwd()), output)  # noqa: PTH109


def fork(function: str, *arguments: Any, env: Mapping[str, str], output: int) -> Process:
    """Call "module:name" in a new process that has torch and transformers imported already."""
    return _submit(_Program(function, list(arguments), dict(env), os.getcwd()), output)  # noqa: PTH109


def _submit(job: _Program, output: int) -> Process:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        socket.send_fds(_server()[0], [msgspec.json.encode(job)], [theirs.fileno(), output])
    return Process(ours)


@functools.cache
def _server() -> tuple[socket.socket, subprocess.Popen[bytes]]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = {
        **os.environ,
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that no import initialises CUDA
        "OPENBLAS_NUM_THREADS": "1",  # nor starts threads
    }
    with theirs:
        argv = [sys.executable, "-P", __file__]
        return ours, subprocess.Popen(argv, stdin=theirs.fileno(), env=env, start_new_session=True)


def _serve(owner: socket.socket) -> None:
    children: dict[int, socket.socket] = {}
    exits, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup.fileno())
    # The only other threads are those of NumPy's idle BLAS pool, which handles a fork itself.
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    try:
        while True:
            if exits in select.select([owner, exits], [], [])[0]:
                exits.recv(4096)
                _reap(children)
                continue
            message, descriptors, _, _ = socket.recv_fds(owner, _MAX_JOB_BYTES, 2)
            if not message:
                return
            job = msgspec.json.decode(message, type=_Program)
            channel, output = socket.socket(fileno=descriptors[0]), descriptors[1]
            if job.function:
                _preload()
            if not (pid := os.fork()):
                _become(job, output, [owner, exits, wakeup, channel, *children.values()])
            os.close(output)
            children[pid] = channel
            _tell(channel, pid)
    finally:
        for pid in children:
            _kill_group(pid)


@functools.cache
def _preload() -> None:
    for module in _PRELOAD:
        importlib.import_module(module)
    # Typer imports its validators only when it first checks a value, so give it one to refuse.
    with contextlib.suppress(SystemExit), contextlib.redirect_stderr(io.StringIO()):
        pkgutil.resolve_name("kvrelay.cli:main")(["ctx", "--port=0"])
    gc.freeze()  # or each child's first collection would copy every shared page


def _reap(children: dict[int, socket.socket]) -> None:
    for pid in list(children):
        # Until it is reaped its pid cannot be reused, so the group is surely its own.
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            _kill_group(pid)
            with children.pop(pid) as channel:
                _tell(channel, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _tell(channel: socket.socket, number: int) -> None:
    with contextlib.suppress(ConnectionError):
        channel.send(b"%d" % number)


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _become(job: _Program, output: int, inherited: list[socket.socket]) -> NoReturn:
    code = 1
    try:
        os.setsid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for sock in inherited:
            sock.close()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.set_inheritable(0, True)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.chdir(job.cwd)
        if job.function is None:
            os.execvpe(job.arguments[0], job.arguments, job.env)
        os.environ.clear()
        os.environ.update(job.env)
        del sys.modules["__main__"].__file__  # or multiprocessing would run this file again
        pkgutil.resolve_name(job.function)(*job.arguments)
        code = 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(bool(request.code))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


if __name__ == "__main__":
    _serve(socket.socket(fileno=0))
    os._exit(0)  # tearing torch down takes a second
