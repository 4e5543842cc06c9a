"""Load for real and simulated clusters: what `kvrelay plan` and the benchmarks share."""
