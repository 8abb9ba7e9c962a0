"""What follows the published state: subscribers, routers and the store."""
