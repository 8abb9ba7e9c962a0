"""Other processes: the shared, HTTP and admin clients, and the admin channel's server end."""
