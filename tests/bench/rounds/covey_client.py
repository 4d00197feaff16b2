"""One of Covey's clients.

Usage: covey_client.py URL
"""

import sys

import covey
from job import Client, Job

if __name__ == "__main__":
    job = Job.current()
    job.note_start_up()
    # As with a server that is not local, the client keeps its downloads on disk.
    result = covey.flower.join(
        sys.argv[1],
        "resnet",
        Client(job, job.index),
        rounds=job.rounds,
        state_dir=job.path(f"state-{job.index}"),
    )
    assert result.rounds == job.rounds, result
