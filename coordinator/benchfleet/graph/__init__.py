"""One model of a network's graph, whatever it was read from; its splits and their costs. No I/O."""
