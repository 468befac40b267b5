"""Copies of a program in wider types: the float64 reference, a remedy, and probes of single ops."""
