"""FedAvg in Flower's Ray simulation. Run it only through loopback.sh.

It uses `start_simulation`, which is deprecated but Flower's fastest: the newer API polls every 0.1 s.
"""

import dataclasses
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import common
import torch


def stay_local(home: str) -> None:
    """Call it before importing Flower. Without that file, Ray asks cloud metadata addresses where it runs."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=home,
        FLWR_HOME=home,
        FLWR_TELEMETRY_ENABLED="0",
        FLWR_DISABLE_UPDATE_CHECK="1",
        FLWR_TRACING_ENABLED="0",
        FLWR_LOG_LEVEL="ERROR",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_enable_metrics_collection="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # So the node's address is 127.0.0.1, and is not looked up.
        RAY_task_events_report_interval_ms="0",
        PYTHONPATH=os.pathsep.join(str(Path(__file__).resolve().parents[up]) for up in (0, 3)),
    )


def simulate(settings: common.Settings, home: str) -> None:
    import flower_client
    import ray
    from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import ServerConfig
    from flwr.server.strategy import FedAvg
    from flwr.simulation import start_simulation

    model = settings.new_model()
    ends = []
    written = json.dumps(dataclasses.asdict(settings))

    class Timed(FedAvg):
        """It trains the cohorts that the other peers do, and adds their replies in client order."""

        def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> list[Any]:
            asked = super().configure_fit(server_round, parameters, client_manager)
            config = {"round": server_round - 1, "settings": written}
            return [
                (proxy, FitIns(parameters, config | {"client": client}))
                for (proxy, _), client in zip(asked, settings.cohort(server_round - 1), strict=True)
            ]

        def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
            assert len(results) == settings.per_round, failures
            results.sort(key=lambda result: result[1].metrics["client"])
            self.final, metrics = super().aggregate_fit(server_round, results, failures)
            ends.append(common.age())
            return self.final, metrics

    strategy = Timed(
        fraction_fit=settings.per_round / settings.clients,
        fraction_evaluate=0.0,
        min_fit_clients=settings.per_round,
        min_available_clients=settings.clients,
        initial_parameters=ndarrays_to_parameters([weight.detach().numpy() for weight in model.parameters()]),
    )
    start_simulation(
        client_fn=flower_client.new_client,
        num_clients=settings.clients,
        strategy=strategy,
        config=ServerConfig(settings.rounds),
        client_resources={"num_cpus": 1, "num_gpus": 0},
        ray_init_args={
            "address": "local",
            "num_cpus": common.CORES,
            "num_gpus": 0,
            "resources": {"TPU": 0},  # A TPU host would be asked about itself over HTTP.
            "include_dashboard": False,
            "log_to_driver": False,
            "_node_ip_address": "127.0.0.1",
            "_temp_dir": home,
        },
    )
    ray.shutdown()
    for weight, trained in zip(model.parameters(), parameters_to_ndarrays(strategy.final), strict=True):
        weight.data = torch.tensor(trained)
    common.report(settings, ends, model)


if __name__ == "__main__":
    # A short name, since Ray's sockets go in it.
    with tempfile.TemporaryDirectory(prefix="fl", ignore_cleanup_errors=True) as folder:
        stay_local(folder)
        simulate(common.Settings.from_arguments(), folder)
