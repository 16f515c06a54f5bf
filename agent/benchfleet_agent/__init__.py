"""The daemon on a host: it offers devices, supervises runners and delivers their journals."""
