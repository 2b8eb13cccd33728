"""What every family of operators shares: loading, and the adapter to torch."""
