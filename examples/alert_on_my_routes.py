"""Say when one of your routes stops being valid, and why.

    python alert_on_my_routes.py mine.txt rtr://cache:3323

The file has a `prefix origin` line for each route that you announce. Put your pager in `alert`.
"""

import sys
from pathlib import Path

from rpki_supervisor import ClientConfig, ResyncRequired, RouteEvent, Routes, Supervisor, Validity


def alert(text: str) -> None:
    print(text, flush=True)


def report(event: RouteEvent) -> None:
    if not event.has_data:
        alert("no RPKI data: the routes are not being checked")
        return
    for change in event:
        if change.after is None or (change.before is None and change.after is Validity.VALID):
            continue
        why = [f"+{vrp}" for vrp in change.added] + [f"-{vrp}" for vrp in change.removed]
        alert(f"{change.prefix} AS{change.origin} is {change.after.value}: {', '.join([event.cause, *why])}")


def main(file: str, *locations: str) -> None:
    rows = [line.split() for line in Path(file).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    routes = Routes.parse([prefix for prefix, _ in rows], [origin for _, origin in rows])
    with Supervisor.start(ClientConfig.of(*locations)) as rpki:
        rpki.wait_ready(timeout=60)
        while True:
            try:
                with rpki.watch_routes(routes) as watch:
                    for event in watch:
                        report(event)
                return
            except ResyncRequired:  # the pager was too slow; a new watch starts from every verdict
                continue


if __name__ == "__main__":
    main(*sys.argv[1:])
