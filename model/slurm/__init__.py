"""Local exceptions to the RPKI (SLURM): the rules, their JSON form and their effect."""
