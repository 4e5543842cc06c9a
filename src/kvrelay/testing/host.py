"""Moved to kvrelay.launch.host."""

from kvrelay.launch.host import count_gpus as count_gpus
from kvrelay.launch.host import reserve_port as reserve_port
from kvrelay.launch.host import share_host as share_host
