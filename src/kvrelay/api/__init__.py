"""The HTTP front that workers and coordinators share."""

from kvrelay.api.completions import Completions, Emit
from kvrelay.api.etcd import stay_registered
from kvrelay.api.handoff import ContextLeg, GenerationLeg, Timings
from kvrelay.api.jobs import Job
from kvrelay.api.logs import configure_logging
from kvrelay.api.replies import Delta, Usage
from kvrelay.api.server import Server, authorization, json_response, stop_signal
from kvrelay.api.sockets import address, listen
from kvrelay.api.tokenizer import Tokenizer

__all__ = [
    "Completions",
    "ContextLeg",
    "Delta",
    "Emit",
    "GenerationLeg",
    "Job",
    "Server",
    "Timings",
    "Tokenizer",
    "Usage",
    "address",
    "authorization",
    "configure_logging",
    "json_response",
    "listen",
    "stay_registered",
    "stop_signal",
]
