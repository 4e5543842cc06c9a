"""What makes any engine a kvrelay worker."""
