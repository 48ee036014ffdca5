"""Two hosts, each a network namespace, with a cable between them and no other way out."""

import re
import shutil
import subprocess
import sys

import pytest

ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]
# The second host waits in its own namespace until the first has handed it one end of the cable.
HOSTS = """
set -e
mkfifo "$3/moved" "$3/cabled"
unshare --net sh -ec '
    echo > "$3/moved"; read _ < "$3/cabled"
    ip address add 10.77.0.2/24 dev cable1; ip link set cable1 up; ip link set lo up
    GLOO_SOCKET_IFNAME=cable1 exec "$1" "$2" 1 "$3"' - "$@" &
read _ < "$3/moved"
ip link add cable0 type veth peer name cable1 netns $!
ip address add 10.77.0.1/24 dev cable0; ip link set cable0 up; ip link set lo up
echo > "$3/cabled"
GLOO_SOCKET_IFNAME=cable0 "$1" "$2" 0 "$3"
wait $!
"""


def can_make_hosts():
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    probe = [*ISOLATED, "ip", "link", "add", "cable0", "type", "veth", "peer", "name", "cable1"]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


@pytest.mark.skipif(not can_make_hosts(), reason="needs iproute2, and leave to make network namespaces")
def test_collectives_between_hosts(tmp_path):
    command = [*ISOLATED, "sh", "-c", HOSTS, "-", sys.executable, __file__, str(tmp_path)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False)
    assert run.returncode == 0, run.stderr
    assert len(set(re.findall(r"net:\[\d+\]", run.stdout))) == 2, "both ranks ran in one namespace"


def run_host(rank, folder):
    import os
    from datetime import timedelta

    import torch
    import torch.distributed as dist
    from batches import assert_same, random_batch

    from tqtensor.distributed import broadcast, broadcast_state_dict, gather, scatter

    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=2, rank=rank)
    for seed in range(10):
        assert_same(broadcast(random_batch(seed) if rank else None, src=1), random_batch(seed))
    rows = [torch.arange(size) for size in (5, 100_000, 7)]
    shares = gather(scatter({"rows": rows}, balance="rows"))
    assert_same(shares, None if rank else [{"rows": rows[1:2]}, {"rows": rows[::2]}])
    state = {"weight": torch.full((3, 500_000), rank + 1.0)}
    broadcast_state_dict(state, 1, bucket_bytes=1 << 20)
    assert (state["weight"] == 2).all()
    dist.destroy_process_group()
    print(os.readlink("/proc/self/ns/net"), flush=True)
    os._exit(0)  # A gloo thread that frees a tensor while Python shuts down aborts the process.


if __name__ == "__main__":
    run_host(int(sys.argv[1]), sys.argv[2])
