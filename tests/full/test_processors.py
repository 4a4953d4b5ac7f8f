"""The same bits from another compiler, and from processors that are only emulated here.

These need Debian's clang, g++-aarch64-linux-gnu, qemu-user, bochs, bochs-term, isolinux, xorriso
and cpio, and a kernel image in /boot.
"""

import os
import platform
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

pytestmark = [pytest.mark.full, pytest.mark.skipif(platform.machine() != "x86_64", reason="x86")]

CSRC = Path(__file__).parents[2] / "csrc"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni"
SETS = {
    "X86": {"avx2": AVX2, "avxvnni": f"{AVX2} -mavxvnni", "avx512": AVX512},
    "ARM": {"neon": "-march=armv8.2-a+dotprod"},
}
BOCHS = """
cpu: model=corei7_icelake_u, ips=200000000
megs: 256
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial.txt
display_library: term
sound: driver=dummy
log: /dev/null
"""


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {missing[0]}")


def build(compiler, family, folder):
    need(compiler)
    common = [
        compiler,
        "-std=c++20",
        "-O2",
        "-ffp-contract=off",
        f"-DOUTRIDER_{family}",
        f"-I{CSRC}",
    ]
    for name, flags in SETS[family].items():
        subprocess.run(
            [*common, *flags.split(), "-c", CSRC / f"kernels_{name}.cpp"], cwd=folder, check=True
        )
    plain = [f for f in CSRC.glob("*.cpp") if not re.match("bindings|kernels_(?!portable)", f.name)]
    # The rest is read as one file, which takes a third of the time.
    files = [Path(__file__).with_name("digest.cpp"), *plain]
    (folder / "all.cpp").write_text("".join(f'#include "{file}"\n' for file in files))
    subprocess.run(
        [*common, "-static", "all.cpp", *folder.glob("*.o"), "-o", "init"], cwd=folder, check=True
    )
    return folder / "init"


def digests(text):
    return dict(re.findall(r"digest (\w+) (\w+)", text))


def run(*command):
    return digests(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build("g++", "X86", tmp_path_factory.mktemp("gcc"))


@pytest.fixture(scope="module")
def bits(program):
    (only,) = set(run(program).values())
    assert only != "0"
    return only


def test_clang_gives_gccs_bits(bits, tmp_path):
    assert set(run(build("clang++", "X86", tmp_path)).values()) == {bits}


def test_arm_gives_the_same_bits_with_and_without_the_dot_product(bits, tmp_path):
    need("qemu-aarch64")
    program = build("aarch64-linux-gnu-g++", "ARM", tmp_path)
    assert run("qemu-aarch64", "-cpu", "max", program) == {"neon": bits, "portable": bits}
    assert run("qemu-aarch64", "-cpu", "cortex-a53", program) == {"portable": bits}


def test_avx512_gives_the_same_bits(bits, program, tmp_path):
    """qemu lacks AVX-512. Bochs has it, but only in a whole machine, which boots into our program."""
    need("bochs", "xorriso", "cpio")
    if not (kernels := sorted(Path("/boot").glob("vmlinuz-*"))):
        pytest.skip("needs a kernel image")
    (disc := tmp_path / "disc").mkdir()
    shutil.copy(kernels[-1], disc / "linux")
    for file in ("ISOLINUX/isolinux.bin", "syslinux/modules/bios/ldlinux.c32"):
        shutil.copy(Path("/usr/lib", file), disc)
    options = "initrd=init console=ttyS0,115200 quiet mitigations=off clearcpuid=xsaves,xsavec"
    (disc / "isolinux.cfg").write_text(f"DEFAULT linux {options}\n")
    packing = ["cpio", "-o", "-H", "newc", "-O", disc / "init"]
    subprocess.run(packing, input=b"init", cwd=program.parent, check=True)
    boot = ["-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table"]
    subprocess.run(
        ["xorriso", "-as", "mkisofs", "-o", "boot.iso", *boot, disc], cwd=tmp_path, check=True
    )
    (tmp_path / "bochsrc").write_text(BOCHS)
    (tmp_path / "go").write_text("continue\n")
    (serial := tmp_path / "serial.txt").touch()
    command, quiet = ["bochs", "-q", "-f", "bochsrc", "-rc", "go"], subprocess.DEVNULL
    with subprocess.Popen(
        command, cwd=tmp_path, stdin=quiet, env=os.environ | {"TERM": "dumb"}
    ) as machine:
        deadline = time.monotonic() + 600
        while machine.poll() is None and time.monotonic() < deadline:
            if "digest avx2" in (text := serial.read_text(errors="replace")) or "panic" in text:
                break
            time.sleep(1)
        machine.kill()
    assert digests(serial.read_text(errors="replace")).get("avx512") == bits
