import numpy as np

import fedloom


class Doubting(fedloom.Strategy):
    """FedBuff, except that a stale update is discounted only if it opposes the last step."""

    def __init__(self, concurrency: int = 20, buffer_size: int = 5, doubt: float = 0.2) -> None:
        self.schedule = fedloom.Always(concurrency, buffer_size)
        self.doubt = doubt
        self.last_step = np.zeros(1)
        self.doubted = 0

    def on_upload(self, server: fedloom.Server, upload: fedloom.Upload) -> None:
        opposes = upload.staleness > 0 and np.sum(upload.delta * self.last_step) < 0
        self.doubted += int(opposes)
        server.add(upload, scale=self.doubt if opposes else 1.0, weight=1.0)

    def on_round_end(self, server: fedloom.Server) -> None:
        self.last_step = server.aggregate()
        server.step(self.last_step)

    def metrics(self, server: fedloom.Server) -> dict[str, float]:
        return {"uploads_doubted": self.doubted}
