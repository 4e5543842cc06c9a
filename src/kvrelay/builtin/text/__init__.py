"""Text into tokens, and tokens into text, tool calls and reasoning."""
