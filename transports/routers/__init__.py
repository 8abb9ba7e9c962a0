"""The listening side of RTR: the sockets on which routers are served."""
