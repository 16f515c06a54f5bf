"""Reading, checking and expanding a spec."""
