"""Working on MLIR modules, and the `hlosum.*` contract in them."""
