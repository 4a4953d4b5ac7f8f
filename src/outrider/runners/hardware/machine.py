"""What this process may really use: cores and memory."""

import contextlib
import functools
import math
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

_CPUS = "sys/devices/system/cpu"
_FAST = 0.75  # of the best core's capacity; cores of one design differ by less
_PROCESSOR_FACT = re.compile(
    r"(?m)^(?:model name|cpu family|model|CPU implementer|CPU part)\s*: (.*)"
)


def description(root: Path = Path("/")) -> str:
    """Tell this kind of machine from others: its processor, its cores and its memory."""
    facts = [platform.machine(), f"{os.cpu_count()} processors"]
    with contextlib.suppress(OSError), (root / "proc/cpuinfo").open(errors="replace") as file:
        facts += _PROCESSOR_FACT.findall(file.read(4096).partition("\n\n")[0])
    if platform.system() == "Darwin":
        facts.append(_sysctl("machdep.cpu.brand_string"))
    return ", ".join([*facts, f"{round(psutil.virtual_memory().total / 2**30)} GiB"])


def gpu_device(root: Path = Path("/")) -> str | None:
    """Name the kind of GPU that this machine seems to have, without loading any driver."""
    is_apple = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return "cuda" if nvidia_files(root) else "mps" if is_apple else None


def nvidia_files(root: Path) -> list[str]:
    files = [*root.glob("dev/nvidia[0-9]*"), *root.glob("usr/lib/wsl/lib/libcuda.so.1")]
    return sorted(path.name for path in files)


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores in our affinity mask, within the cgroup's quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = _cores_of(os.sched_getaffinity(0), root)
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for group in _cgroups(root, "cpu"):
        limit = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, max(1, math.floor(int(limit[0]) / int(limit[1]))))
    return cores


def fast_cores(root: Path = Path("/")) -> int:
    """Count the cores in our affinity mask that are not efficiency cores. 0 stands for unknown."""
    if platform.system() == "Darwin":
        return int(_sysctl("hw.perflevel0.physicalcpu") or 0)
    if not hasattr(os, "sched_getaffinity"):
        return 0
    cpus = os.sched_getaffinity(0)
    if intels := _words(root / "sys/devices/cpu_core/cpus"):  # such as 0-7,16
        ends = ([int(cpu) for cpu in part.split("-")] for part in intels[0].split(","))
        return _cores_of(
            cpus & {cpu for each in ends for cpu in range(each[0], each[-1] + 1)}, root
        )
    capacity = {cpu: int(*_words(root / f"{_CPUS}/cpu{cpu}/cpu_capacity")) for cpu in cpus}
    least = _FAST * max(capacity.values())
    return _cores_of({cpu for cpu in cpus if capacity[cpu] >= least}, root)


def _cores_of(cpus: set[int], root: Path) -> int:
    """Two hardware threads of one core count once: they share the units that the kernels fill."""
    siblings = (_words(root / f"{_CPUS}/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus)
    return len({tuple(own) or cpu for cpu, own in zip(cpus, siblings, strict=True)})


def memory_nodes(root: Path = Path("/")) -> list[tuple[int, list[int]]]:
    """Return each NUMA node that has processors in our affinity mask, with those processors."""
    nodes = []
    for folder in root.glob("sys/devices/system/node/node[0-9]*"):
        own = {int(cpu.name.removeprefix("cpu")) for cpu in folder.glob("cpu[0-9]*")}
        if usable := sorted(own & os.sched_getaffinity(0)):
            nodes.append((int(folder.name.removeprefix("node")), usable))
    return sorted(nodes)


def usable_memory(root: Path = Path("/")) -> int:
    """Return the bytes that we could take without swapping, within what the cgroup has left."""
    memory = int(psutil.virtual_memory().available)
    for group in _cgroups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            memory = min(memory, max(0, int(limit[0]) - _in_use(group)))
    return memory


def _in_use(group: Path) -> int:
    """Return a control group's bytes, less the cached files that the kernel drops when it must."""
    usage = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
    words = _words(group / "memory.stat")
    stats = dict(zip(words[::2], words[1::2], strict=False))
    files = (
        stats.get(f"total_{name}", stats.get(name, 0)) for name in ("active_file", "inactive_file")
    )
    return max(0, int(usage[0]) - sum(map(int, files))) if usage else 0


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield our control group and those above it, of either version. Any may set a limit."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


@functools.cache
def _sysctl(name: str) -> str:
    """Ask macOS. A name that it does not know gives nothing."""
    asked = subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True)
    return asked.stdout.strip()


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []
