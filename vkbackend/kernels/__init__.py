"""One module for each family of kernels. Each chooses the variant, tiles and splits, and emits dispatches."""
