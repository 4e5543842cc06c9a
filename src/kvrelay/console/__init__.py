"""What commands and benchmarks share: options, tables, progress and plots."""
