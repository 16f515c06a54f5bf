"""CNTK: its BrainScript configuration files, and its logs."""
