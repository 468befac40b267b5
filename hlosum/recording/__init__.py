"""Recording the jitted calls of a program that was not edited."""
