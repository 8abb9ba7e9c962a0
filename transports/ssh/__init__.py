"""RTR over SSH, on paramiko. Only `known_hosts` can be imported without importing paramiko."""
