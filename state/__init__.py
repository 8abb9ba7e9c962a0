"""The supervisor's state as a value, and the rules that lead from sources to a snapshot. No threads."""
