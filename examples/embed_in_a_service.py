"""A route filter that embeds a supervisor: `python embed_in_a_service.py rtr://cache:3323 < routes`.

It reads `prefix origin` lines and says what it would do with each route.
"""

import sys

from rpki_supervisor import ClientConfig, DataUnavailableError, InvalidInputError, Supervisor, Validity


def decide(rpki: Supervisor, prefix: str, origin: str) -> str:
    try:
        verdict = rpki.validate(prefix, origin)
    except DataUnavailableError:
        # No data is not "not found". What to do without RPKI is a policy, and it is yours.
        return "hold"
    return "reject" if verdict is Validity.INVALID else "accept"


def main(locations: list[str]) -> None:
    # Each location is a group of its own; the first that is healthy answers.
    with Supervisor.start(ClientConfig.of(*locations)) as rpki:
        rpki.wait_ready(timeout=30)
        for line in sys.stdin:
            prefix, _, origin = line.strip().partition(" ")
            try:
                print(decide(rpki, prefix, origin), prefix, origin, flush=True)
            except InvalidInputError as error:
                print(error, file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
