"""Forks, garbage collection and exits leave nothing behind. The programs are in lives.py."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

# A thread that is inside torch, UCX or uvloop when the interpreter goes may crash the process. This
# handler is the first to be registered, and so the last to run.
MAIN = """
import atexit, threading

@atexit.register
def check():
    if names := [thread.name for thread in threading.enumerate() if "kvrelay" in thread.name]:
        print("still running:", names, flush=True)

from tests.transfer import lives
lives.serve()
"""
# UCX says so if a lane connects to a sender whose shared memory has just gone.
GONE = r"mm_(posix|sysv|ep)\.c:\d+ +UCX +ERROR|no active messages transport to .*: posix/memory"
EXPECTED = re.compile(f"was collected without|{GONE}")
WAYS = {
    "cma": ({}, {"allow_mapped_reads": False}),
    "ucx": ({"UCX_TLS": "posix"}, {}),
    "nixl": ({}, {"backend": "NIXL"}),
    "cuda_ipc": ({}, {"device": "cuda"}),
    "cuda tcp": ({"UCX_TLS": "tcp"}, {"device": "cuda"}),
}


@pytest.fixture(scope="module")
def run():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command, root = [sys.executable, "-c", MAIN], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, text=True, **pipes) as server:

        def run(name, environment=None, settings=None):
            """Gives all that the program printed, and then its exit code."""
            print(
                json.dumps([name, environment or {}, settings or {}]), file=server.stdin, flush=True
            )
            lines = []
            for line in server.stdout:
                lines.append(line.strip())
                if line.startswith("exit code"):
                    break
            return "\n".join(line for line in lines if line and not EXPECTED.search(line))

        yield run


@pytest.mark.parametrize(
    "name",
    [
        "a_child_keeps_no_port_or_connection",
        "a_child_of_an_event_loop_leaves_its_parents_leases_alone",
        "blocking_ones_are_collected",
        "they_are_collected_as_their_loop_ends",
        "they_are_collected_while_their_loop_stands_still",
        "a_start_is_cancelled",
        "it_outlives_its_event_loop",
        "an_exit_handler_shuts_down",
        "a_thread_outlives_the_main_thread",
    ],
)
def test_a_program_ends_cleanly(run, name):
    assert (output := run(name)) == "exit code 0", output


@pytest.mark.parametrize("way", [way for way in WAYS if "cuda" not in way])
def test_a_child_cannot_use_or_harm_its_parents_transfers(run, way):
    assert (output := run("a_child_tries_its_parents_calls", *WAYS[way])) == "exit code 0", output


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[pytest.mark.gpu] * ("cuda" in way)) for way in WAYS]
)
def test_a_program_may_return_in_mid_transfer(run, way):
    assert (output := run("it_returns_in_mid_transfer", *WAYS[way])) == "exit code 0", output
