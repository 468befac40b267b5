"""Modules in and out: every form that they travel in, and what is refused."""
