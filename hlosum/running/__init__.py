"""Running a function or a module, observed or plain."""
