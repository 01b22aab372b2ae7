import os
import shutil
import subprocess
from importlib import metadata

import pytest
from machine import LAB, Machine

# Several tests share the cores, so idle torch threads must not spin.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


def pytest_collection_modifyitems(items):
    # A test that opens the GPU in this process would make it busy for the burn-ins after it.
    items.sort(key=lambda item: "device" in item.fixturenames)


@pytest.fixture
def machine(tmp_path, request):
    machine = Machine(tmp_path, real=bool(request.node.get_closest_marker("real_gpu")))
    yield machine
    machine.clean_up()


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.real_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def need():
    """Finds a program, or skips the test. CI installs them all, so there a skip is a failure."""

    def find(*names):
        found = next(filter(None, map(shutil.which, names)), None)
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
        return found

    return find


@pytest.fixture(scope="session")
def nvml(need, tmp_path_factory):
    """The folder that holds the stand-in libnvidia-ml.so.1."""
    header = next(f for f in metadata.files("nvidia-nvml-dev") if f.name == "nvml.h").locate()
    folder = tmp_path_factory.mktemp("nvml")
    library, source = folder / "libnvidia-ml.so.1", LAB / "nvml_stand_in.c"
    subprocess.run(
        [need("gcc"), "-shared", "-fPIC", f"-I{header.parent}", "-o", library, source], check=True
    )
    shutil.copy(library, folder / "libcuda.so.1")
    return folder
