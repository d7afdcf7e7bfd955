import numpy as np
import torch

from fedloom.training.batches import DeviceRows


def test_a_clients_rows_go_to_another_device_once():
    shard = np.zeros((9, 2), "u1")
    shard.flags.writeable = False
    rows = DeviceRows(torch.device("meta"))
    for _ in range(3):
        joined = rows.joined([shard[:4], shard[4:], shard[:2].copy()])
    assert (joined.shape, joined.device.type) == ((11, 2), "meta")
    assert sorted(len(tensor) for _, tensor in rows.kept.values()) == [4, 5]
