"""RPKI data kept in sync from RTR caches and JSON exports, and routes validated against it."""
