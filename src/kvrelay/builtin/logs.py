"""Hugging Face's logs, in ours."""

import logging
import sys

from kvrelay.core.config import ProcessConfig


def adopt_hugging_face_logs(config: ProcessConfig) -> None:
    """Its libraries write past our handler, and draw bars that only a terminal can show."""
    from transformers.utils.logging import disable_progress_bar

    for library in map(logging.getLogger, ("transformers", "huggingface_hub")):
        library.handlers.clear()
        library.propagate = True
    if config.log_format == "json" or not sys.stderr.isatty():
        disable_progress_bar()
