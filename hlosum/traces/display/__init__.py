"""How a trace presents itself: its summary, the spelling of its fields, and a notebook's cell."""
