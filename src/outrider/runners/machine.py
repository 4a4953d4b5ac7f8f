"""What this process may really use: cores, memory and instruction sets."""

import contextlib
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from outrider import _core
from outrider.errors import OutriderError

_PROCESSOR_FACT = re.compile(
    r"(?m)^(?:model name|cpu family|model|CPU implementer|CPU part)\s*: (.*)"
)


def kernel_set() -> str:
    usable = _core.kernel_sets()
    chosen = os.environ.get("OUTRIDER_ISA", "").strip().lower() or usable[0]
    if chosen not in usable:
        raise OutriderError(
            f"OUTRIDER_ISA is {chosen!r}, but this processor runs only {', '.join(usable)}."
        )
    return chosen


def description(root: Path = Path("/")) -> str:
    """Tell this kind of machine from others: its processor, its cores and its memory."""
    facts = [platform.machine(), f"{os.cpu_count()} processors"]
    with contextlib.suppress(OSError), (root / "proc/cpuinfo").open(errors="replace") as file:
        facts += _PROCESSOR_FACT.findall(file.read(4096).partition("\n\n")[0])
    return ", ".join([*facts, f"{round(psutil.virtual_memory().total / 2**30)} GiB"])


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores in our affinity mask, within the cgroup's quota.

    Two hardware threads of one core count once: they share the units that the kernels saturate.
    """
    if hasattr(os, "sched_getaffinity"):
        cpus = root / "sys/devices/system/cpu"
        siblings = {
            tuple(_words(cpus / f"cpu{cpu}/topology/thread_siblings_list")) or cpu
            for cpu in os.sched_getaffinity(0)
        }
        cores = len(siblings)
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for group in _cgroups(root, "cpu"):
        limit = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, max(1, math.floor(int(limit[0]) / int(limit[1]))))
    return cores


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


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []
