"""Moved to kvrelay.launch.launcher."""

from kvrelay.launch.launcher import Process as Process
from kvrelay.launch.launcher import execute as execute
from kvrelay.launch.launcher import fork as fork
