"""How a client reaches a coordinator or a store: the connection, the embedded coordinator and the home."""
