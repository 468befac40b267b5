"""The HTML report: one self-contained page, whose scripts are in `templates`."""
