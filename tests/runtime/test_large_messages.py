"""No count that MPI is given exceeds its 32 bits.

`mpiexec -n 2 python test_large_messages.py 2200000000` tries a real size with any MPI library, in 9 GB of memory.
"""

import subprocess
import sys
import zlib

import numpy as np
from pirkit import distributed
from pirkit.runtime.engines.mpi import messages
from pirkit.runtime.engines.mpi.meetings import Meetings
from pirkit.runtime.engines.processes import LOOPBACK, mpi_world


def marked(size, rank):
    x = np.zeros(size, np.uint8)
    x[:: size // 7], x[-1] = rank + 1, rank + 9
    return x


def exchange(size):
    distributed.init_parallel_env()
    rank, empty = distributed.get_rank(), np.empty(0, np.uint8)
    checksum = zlib.crc32(marked(size, 0))

    def expect(received):
        assert rank == 0 or zlib.crc32(received) == checksum

    x = marked(size, rank)
    distributed.recv(x, 0) if rank else distributed.send(x, 1)
    expect(x)
    x = marked(size, rank)
    distributed.broadcast(x, 0)
    expect(x)
    parts = []
    distributed.all_gather(parts, empty if rank else x)
    expect(parts.pop(0))
    parts = []
    distributed.alltoall(parts, [empty, empty if rank else x])
    expect(parts.pop(0))
    meetings = Meetings(mpi_world())
    expect(meetings.collect(0, "activation", "") if rank else meetings.post(1, "activation", x))
    meetings.finish()


def test_tensors_of_many_blocks():
    from support import ENV  # the ranks do not have the helpers on their path

    done = subprocess.run(
        ["mpiexec.gforker", "-n", "2", sys.executable, __file__, "1000", "64"], env=ENV | LOOPBACK, capture_output=True
    )
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    messages.MOST_BYTES = int(sys.argv[2]) if sys.argv[2:] else messages.MOST_BYTES
    exchange(int(sys.argv[1]))
