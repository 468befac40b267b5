"""Which call of one recorded run is which call of another."""
