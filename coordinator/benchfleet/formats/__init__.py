"""One module to each outside format, and the decoding of a journal's bodies."""
