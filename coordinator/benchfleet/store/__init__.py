"""A coordinator's home: the SQLite index, blobs and journals."""
