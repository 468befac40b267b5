"""A CUDA driver that runs JAX's real CUDA plugin on the CPU. See docs/standin.md."""
