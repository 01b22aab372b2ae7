"""A simulated InfiniBand fabric under the real tools. It needs no root and no namespace."""

import os
import re
import shlex
import subprocess
import time
import uuid
from collections import defaultdict
from pathlib import Path

SPARE_PORTS = 2


def fat_tree(hosts=("n1", "n2", "n3"), rails=("mlx5_0",), leaves=2, spines=2):
    """Cables. Hosts are dealt to the leaves in turn, and a leaf's first ports are its uplinks."""
    cables = [
        (f"leaf{leaf}", spine, f"spine{spine}", leaf)
        for leaf in range(1, leaves + 1)
        for spine in range(1, spines + 1)
    ]
    used = defaultdict(lambda: spines)
    for at, host in enumerate(hosts):
        leaf = f"leaf{at % leaves + 1}"
        for rail in rails:
            used[leaf] += 1
            cables.append((f"{host} {rail}", 1, leaf, used[leaf]))
    return cables


class Fabric:
    """A cable is (node, port, node, port), and may end with a rate such as "1xHDR".

    A name with a space, such as "n1 mlx5_0", is an adapter. The tools run on the first of them.
    """

    def __init__(self, folder, need, cables=None, rate="4xHDR", first_guid=0x100000):
        self.folder = Path(folder)
        self._need = need
        self._ports = defaultdict(dict)
        for a, a_port, b, b_port, *own_rate in cables or fat_tree():
            self._ports[a][a_port] = (b, b_port, *own_rate, rate)[:3]
            self._ports[b][b_port] = (a, a_port, *own_rate, rate)[:3]
        self._guids = {name: first_guid + 0x100 * at for at, name in enumerate(self._ports)}
        library = next(Path("/usr/lib").glob("*/umad2sim/libumad2sim.so"), None)
        self._env = {
            "IBSIM_SOCKNAME": f"burnin-{uuid.uuid4().hex[:12]}",
            "SIM_HOST": next(name for name in self._ports if " " in name),
            "LD_PRELOAD": str(library or need("libumad2sim.so")),
        }

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "net").write_text("\n".join(map(self._record, self._ports)))
        self._log = self.folder / "ibsim.log"
        nodes, ports = len(self._ports), sum(self._size(name) + 1 for name in self._ports)
        room = ["-N", str(nodes + 1), "-S", str(nodes + 1), "-P", str(ports + 1)]
        # It does not stop at the end of its input, so it would outlive a test that is killed.
        tied = [self._need("setpriv"), "--pdeathsig", "KILL"]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*tied, self._need("ibsim"), *room, "-s", "net"],
                cwd=self.folder,
                env=os.environ | {"IBSIM_SOCKNAME": self._env["IBSIM_SOCKNAME"]},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
            )
        self._prompts = 0
        try:
            self._prompt()
            self.sweep()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()

    def port_guid(self, adapter, port=1):
        return f"0x{self._guids[adapter] + port:016x}"

    def lid(self, node):
        listing = self.run("ibnetdiscover").stdout
        return int(re.search(rf'"{re.escape(self._description(node))}" lid (\d+)', listing)[1])

    def unlink(self, node, port=1):
        self._tell(f'Unlink "{node}"[{port}]')
        self.sweep()

    def relink(self, node, port=1):
        self._tell(f'ReLink "{node}"[{port}]')
        self.sweep()

    def set_counter(self, node, port, name, value):
        """`name` is perfquery's, such as SymbolErrorCounter or PortCountersExtended.PortRcvData."""
        name = name if "." in name else f"PortCounters.{name}"
        answer = self._tell(f'PerformanceSet "{node}"[{port}] {name}={value}')
        assert "has been set" in answer, answer

    def sweep(self):
        """One pass of the subnet manager, which gives out LIDs and routes."""
        state = {"OSM_CACHE_DIR": str(self.folder), "OSM_TMP_DIR": str(self.folder)}
        done = self.run("opensm", "-o", "-f", self.folder / "opensm.log", env=state)
        assert done.returncode == 0, done.stdout

    def run(self, tool, *arguments, env=None):
        """Its `stdout` has standard error in it too."""
        return subprocess.run(
            [self._need(tool, f"/usr/sbin/{tool}"), *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self._env | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )

    def write_wrappers(self, bin_folder, tools=("ibnetdiscover", "perfquery")):
        """They work from any process. One in another network namespace must be root."""
        Path(bin_folder).mkdir(parents=True, exist_ok=True)
        settings = [f"{name}={value}" for name, value in self._env.items()]
        space = f"/proc/{self._process.pid}/ns/net"  # where the abstract socket is
        enter = shlex.join([self._need("nsenter"), f"--net={space}"])
        for tool in tools:
            command = shlex.join(["/usr/bin/env", *settings, self._need(f"/usr/sbin/{tool}", tool)])
            script = Path(bin_folder, tool)
            # The preloaded library makes a sysfs of its own in the working folder.
            script.write_text(
                "#!/bin/sh\n"
                f"cd {shlex.quote(str(self.folder))} 2>/dev/null || cd /tmp\n"
                f'[ /proc/self/ns/net -ef {space} ] && exec {command} "$@"\n'
                f'exec {enter} {command} "$@"\n'
            )
            script.chmod(0o755)

    def _size(self, name):
        if " " in name:
            return max(self._ports[name])
        return max(max(ports) for ports in self._ports.values()) + SPARE_PORTS

    def _description(self, name):
        return name if " " in name else f"MF0;{name}:MQM8700/U1"

    def _record(self, name):
        key, kind = ("caguid", "Hca") if " " in name else ("switchguid", "Switch")
        lines = [
            f"{key}={self._guids[name]:#x}",
            f'{kind}\t{self._size(name)} "{name}"\t# "{self._description(name)}"',
        ]
        for port, (peer, peer_port, rate) in sorted(self._ports[name].items()):
            own = "lid 0 lmc 0 " if " " in name else ""
            lines.append(f'[{port}]\t"{peer}"[{peer_port}]\t# {own}"{peer}" lid 0 {rate}')
        return "\n".join(lines) + "\n"

    def _tell(self, command):
        self._process.stdin.write(f"{command}\n".encode())
        answer = self._prompt()
        assert not re.search("^# ", answer, re.MULTILINE), answer
        return answer

    def _prompt(self):
        """Waits for the next, and returns what came before it."""
        self._prompts += 1
        end = time.monotonic() + 60
        while len(answers := self._log.read_text().split("sim> ")) <= self._prompts:
            assert self._process.poll() is None and time.monotonic() < end, answers[-1]
            time.sleep(0.01)
        return answers[self._prompts - 1]
