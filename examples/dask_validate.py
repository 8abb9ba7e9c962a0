"""Validate more routes than one machine holds, on Dask.

    python examples/dask_validate.py vrps.json 'routes-*.csv' [--scheduler tcp://HOST:8786]

The route files have the columns `prefix` and `origin`. Without `--scheduler` a local cluster is started.
`count_verdicts` takes a running supervisor's `snapshot()` too, which keeps its deadline on the workers.
"""

import argparse
import json
from collections import Counter
from contextlib import ExitStack

import dask
import dask.dataframe as dd
import pandas as pd
from dask.distributed import Client, LocalCluster

from rpki_supervisor import Snapshot, load_snapshot


def count_partition(routes: pd.DataFrame, snapshot: Snapshot) -> Counter[str]:
    return Counter(snapshot.validate_many(routes["prefix"], routes["origin"], errors="mark").counts())


def count_verdicts(client: Client, snapshot: Snapshot, routes: dd.DataFrame) -> Counter[str]:
    # Each worker gets the snapshot once. Passed to the tasks directly, it would travel with the graph.
    on_workers = client.scatter(snapshot, broadcast=True, hash=False)
    tasks = [dask.delayed(count_partition)(partition, on_workers) for partition in routes.to_delayed()]
    return sum(client.gather(client.compute(tasks)), Counter())


def main() -> None:
    parser = argparse.ArgumentParser(description="Count the verdicts of partitioned routes.")
    parser.add_argument("export", help="a JSON or CSV export of VRPs")
    parser.add_argument("routes", help="CSV files of routes, as a glob pattern")
    parser.add_argument("--scheduler", help="the address of a running cluster")
    options = parser.parse_args()

    snapshot = load_snapshot(options.export)
    routes = dd.read_csv(options.routes, dtype=str)
    with ExitStack() as stack:
        cluster = options.scheduler or stack.enter_context(
            LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        )
        client = stack.enter_context(Client(cluster))
        print(json.dumps(count_verdicts(client, snapshot, routes), sort_keys=True))


if __name__ == "__main__":
    main()
