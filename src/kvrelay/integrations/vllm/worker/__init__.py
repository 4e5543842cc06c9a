"""The connector in vLLM's worker processes, one for each rank."""
