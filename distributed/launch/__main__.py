"""The `launch` command."""

import signal
import sys

from ...dialects.errors import PirkitError
from .jobs import run_job
from .options import parse


def main() -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the job is cleared away
    try:
        run_job(parse(sys.argv[1:], with_help=True))
    except KeyboardInterrupt:
        return 130
    except PirkitError as error:
        print(f"launch: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
