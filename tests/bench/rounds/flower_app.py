"""The job as a Flower app, with SecAgg+."""

import numpy as np
from flwr.app import Context
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
from flwr.serverapp import Grid, ServerApp
from job import Client, Job

job = Job.current()
client = ClientApp(
    client_fn=lambda context: Client(job, job.index).to_client(), mods=[secaggplus_mod]
)
server = ServerApp()


@server.main()
def run_rounds(grid: Grid, context: Context) -> None:
    initial = list(np.load(job.path("initial.npz")).values())
    strategy = FedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=job.clients,
        min_available_clients=job.clients,
        initial_parameters=ndarrays_to_parameters(initial),
    )
    context = LegacyContext(context, ServerConfig(num_rounds=job.rounds), strategy)
    # Flower has no defaults for these two. They are Covey's: every client is a
    # neighbour of every other, and 30% may drop out.
    secure = SecAggPlusWorkflow(
        num_shares=job.clients,
        reconstruction_threshold=job.clients - 3 * job.clients // 10,
    )
    DefaultWorkflow(fit_workflow=secure)(grid, context)
    final = context.state.array_records[MAIN_PARAMS_RECORD].to_numpy_ndarrays()
    np.savez(job.path("unfinished.npz"), *final)
    job.path("unfinished.npz").rename(job.path("final.npz"))
