"""The host's memory, on a stand-in server."""

from machine import HOST


def test_bad_host_memory_blames_its_numa_node_and_no_gpu(machine, nvml):
    machine.fit_gpus(nvml, 1)
    for node in range(2):
        machine.hardware.put(f"sys/devices/system/node/node{node}/cpulist", "0-4095")
    machine.hardware.put("proc/self/cgroup", "0::/job/step")
    machine.hardware.put("sys/fs/cgroup/job/memory.max", 2**26)
    machine.hardware.put("proc/meminfo", f"MemTotal: {100 * 1024} kB")  # so that is no sliver
    machine.gpu_profile("h100-sxm", lengths={"host_memory_size": "50%"})
    machine.plant("aliased_page", on="HOST-0")
    run = machine.run("suites/l10/test_host_memory.py")
    (failure,) = run.target["failures"]
    assert (failure["signature"], failure["parts"]) == (
        "host.memory_errors",
        [f"{HOST} host memory (NUMA node 0)"],
    )
    covered = float(run.measurements("host.memory_errors.bytes_covered")[0]["value"])
    assert 2**25 <= covered <= 2**26

    machine.gpu_profile("h100-sxm", lengths={"host_memory_size": "96MiB"})  # more than the job's
    run = machine.run("suites/l10/test_host_memory.py")
    assert run.signatures("errors") == {"memory.not_allocated"}
