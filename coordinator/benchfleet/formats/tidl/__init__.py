"""The files of TI's deep learning library: configurations, networks and compiled artifacts."""
