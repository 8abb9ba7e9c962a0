"""Each harness has `seeds()`, `WORDS` for the mutator, and `check(data)`, which raises for a finding.

One that starts threads also has `running()`, a context that ends them.
"""

HARNESSES = (
    "prefixes",
    "paths",
    "json_export",
    "csv_export",
    "route_list",
    "route_json",
    "mrt",
    "rtr_client",
    "rtr_server",
    "slurm",
    "snapshot",
    "config",
    "batches",
    "admin",
)
