"""What every GPU engine shares: finding devices, the driver interface with its back ends, and the measuring loop."""
