"""Where a NaN or an inf came from."""
