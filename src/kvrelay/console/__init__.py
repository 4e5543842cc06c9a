"""What commands and benchmarks share: options, progress and plots."""
