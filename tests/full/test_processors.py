"""The same bits from another compiler, and from processors that are only emulated here.

These need Debian's clang, g++-aarch64-linux-gnu, qemu-user, bochs and bochs-term.
"""

import itertools
import os
import platform
import re
import shutil
import signal
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from outrider import _core

pytestmark = [pytest.mark.full, pytest.mark.skipif(platform.machine() != "x86_64", reason="x86")]

CSRC = Path(__file__).parents[2] / "csrc"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
SETS = {
    "X86": {
        "avx2": AVX2,
        "avxvnni": f"{AVX2} -mavxvnni",
        "avx512bw": AVX512,
        "avx512": f"{AVX512} -mavx512vnni",
        "amx": f"{AVX512} -mavx512vnni -mamx-tile -mamx-int8",
    },
    "ARM": {"neon": "-march=armv8.2-a+dotprod", "i8mm": "-march=armv8.2-a+dotprod+i8mm"},
}
BOCHS = """
cpu: model=corei7_icelake_u, reset_on_triple_fault=0
megs: 128
floppya: 1_44=boot, status=inserted
boot: floppy
ata0-master: type=disk, path=image, cylinders=16, heads=16, spt=63
port_e9_hack: enabled=1
display_library: term
sound: driver=dummy
log: /dev/null
"""


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {missing[0]}")


def build(compiler, family, folder, *options):
    need(compiler)
    common = [
        compiler,
        "-std=c++20",
        "-O2",
        "-ffp-contract=off",
        f"-DOUTRIDER_{family}",
        f"-I{CSRC}",
        *options,
    ]

    def compile_set(name):
        flags, emulation = (
            SETS[family][name].split(),
            Path(__file__).with_name(f"emulated_{name}.h"),
        )
        if "-DEMULATED" in options and emulation.exists():
            flags += ["-include", emulation]
        subprocess.run(
            [*common, *flags, "-c", CSRC / f"kernels/{name}.cpp"], cwd=folder, check=True
        )

    with ThreadPoolExecutor(2) as compilers:
        list(compilers.map(compile_set, SETS[family]))
    apart = {"bindings", *SETS["X86"], *SETS["ARM"]}
    plain = [file for file in CSRC.rglob("*.cpp") if file.stem not in apart]
    # The rest is read as one file, which takes a third of the time.
    files = [Path(__file__).with_name("digest.cpp"), *plain]
    (folder / "all.cpp").write_text("".join(f'#include "{file}"\n' for file in files))
    subprocess.run(
        [*common, "-static", "all.cpp", *folder.glob("*.o"), "-o", "init"], cwd=folder, check=True
    )
    return folder / "init"


def digests(text):
    return dict(re.findall(r"digest (\w+) (\w+ size \S+)", text))


def size(digest):
    return float(digest.split()[-1])


def run(*command):
    return digests(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build("g++", "X86", tmp_path_factory.mktemp("gcc"), "-DEMULATED")


@pytest.fixture(scope="module")
def bits(program):
    (only,) = set(run(program).values())
    assert 0 < size(only) < 1e30
    return only


@pytest.mark.skipif("avx2" not in _core.kernel_sets(), reason="its vectors need AVX2")
def test_avxvnni_gives_the_same_bits_with_its_instructions_emulated(bits, program):
    assert run(program)["emulated_avxvnni"] == bits


def test_clang_gives_gccs_bits(bits, tmp_path):
    assert set(run(build("clang++", "X86", tmp_path)).values()) == {bits}


def test_arm_gives_the_same_bits_with_and_without_its_integer_products(bits, tmp_path):
    need("qemu-aarch64")
    program = build("aarch64-linux-gnu-g++", "ARM", tmp_path)
    assert run("qemu-aarch64", "-cpu", "max", program) == dict.fromkeys(
        ["neon", "i8mm", "portable"], bits
    )
    assert run("qemu-aarch64", "-cpu", "neoverse-n1", program) == {"neon": bits, "portable": bits}
    assert run("qemu-aarch64", "-cpu", "cortex-a53", program) == {"portable": bits}


def test_avx512_and_emulated_amx_give_the_same_bits(bits, program, tmp_path):
    """qemu lacks AVX-512. Bochs has it, but only in a whole machine, which boots our program."""
    need("bochs")
    elf, image = program.read_bytes(), bytearray(16 * 16 * 63 * 512)
    for number in range(elf[56]):
        kind, _, offset, address, _, count = struct.unpack_from("<IIQQQQ", elf, 64 + 56 * number)
        if kind == 1:  # a segment to load
            image[address - 0x400000 : address - 0x400000 + count] = elf[offset : offset + count]
    (tmp_path / "image").write_bytes(image)
    (tmp_path / "bochsrc").write_text(BOCHS)
    (tmp_path / "go").write_text("continue\nquit\n")
    subprocess.run(
        ["as", Path(__file__).with_name("boot.s"), "-o", tmp_path / "boot.o"], check=True
    )
    linking = ["ld", "-Ttext=0x7c00", "-e0x7c00", "--oformat=binary", "boot.o", "-o", "boot"]
    subprocess.run(linking, cwd=tmp_path, check=True)
    command = [
        "env",
        "TERM=dumb",
        "timeout",
        "-sKILL",
        "400",
        "bochs",
        "-f",
        "bochsrc",
        "-rc",
        "go",
    ]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        command, cwd=tmp_path, text=True, start_new_session=True, **pipes
    ) as bochs:
        text = "".join(itertools.islice((line for line in bochs.stdout if "digest" in line), 2))
        os.killpg(bochs.pid, signal.SIGKILL)  # the narrower sets come next, and take minutes here
    found = digests(text)
    assert [found[name] for name in ("avx512", "emulated_amx")] == [bits, bits]
