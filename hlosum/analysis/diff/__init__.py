"""Where two traces part ways."""
