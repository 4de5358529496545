"""The reference collectives, between two processes that each run this file."""

import datetime
import json
import os
import socket
import subprocess
import sys

import torch
import torch.distributed as dist

from ferrule.backend import Communicator


def exchange(store, rank):
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group(
        "gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2, timeout=timeout
    )
    world = Communicator(dist.group.WORLD)
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]]) + 10 * rank
    sent, received = ([0, 2], [0, 1]) if rank == 0 else ([1, 1], [2, 1])
    results = {
        "all_reduce": world.all_reduce(x.clone()),
        "all_gather": world.all_gather(x),
        "reduce_scatter": world.reduce_scatter(x.clone()),
        "all_to_all": world.all_to_all(x, sent, received),
    }
    if rank == 0:
        world.send(x, 1)
    else:
        results["receive"] = world.receive(torch.empty(2, 2), 0)
    dist.barrier()
    dist.destroy_process_group()
    return {name: result.tolist() for name, result in results.items()}


def test_collectives_over_gloo(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, __file__, tmp_path / "store"]
    with (
        subprocess.Popen([*command, "0"], stdout=subprocess.PIPE, env=environment) as first,
        subprocess.Popen([*command, "1"], stdout=subprocess.PIPE, env=environment) as second,
    ):
        outputs = [process.communicate()[0] for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0)
    both = {"all_reduce": [[12, 14], [16, 18]], "all_gather": [[1, 2], [3, 4], [11, 12], [13, 14]]}
    assert json.loads(outputs[0]) == both | {"reduce_scatter": [[12, 14]], "all_to_all": [[11, 12]]}
    assert json.loads(outputs[1]) == both | {
        "reduce_scatter": [[16, 18]],
        "all_to_all": [[1, 2], [3, 4], [13, 14]],
        "receive": [[1, 2], [3, 4]],
    }


if __name__ == "__main__":
    print(json.dumps(exchange(sys.argv[1], int(sys.argv[2]))))
