"""Runs a static x86-64 program on an emulated Ice Lake, as qemu has no AVX-512.

Bochs emulates a whole machine, so the program goes on a disc with Linux, and prints to a serial
port. It needs Debian's bochs, bochs-term, busybox-static, cpio, genisoimage, isolinux and
linux-image-cloud-amd64.
"""

import os
import shutil
import subprocess
from pathlib import Path

INIT = """#!/busybox sh
/busybox mknod /dev/ttyS1 c 4 65
/program > /output 2>&1
echo "status $?" >> /output
/busybox cat /output > /dev/ttyS1
/busybox reboot -f
"""
# Linux does not start with the features that are cleared, as Bochs 2.7 has them. `reboot=t` is a
# triple fault, which ends Bochs.
BOOT = "default linux initrd=initrd reboot=t panic=-1 clearcpuid=xsaves,xsavec,fsrm,pku\n"
MACHINE = """megs: 512
cpu: model=corei7_icelake_u, ips=200000000, reset_on_triple_fault=0
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com2: enabled=1, mode=file, dev=serial
display_library: term
sound: driver=dummy
speaker: enabled=0
panic: action=fatal
"""
LOADER = "/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32"


def make_disc(program, folder):
    root, disc = folder / "root", folder / "disc"
    root.mkdir()
    disc.mkdir()
    shutil.copy(program, root / "program")
    shutil.copy("/bin/busybox", root)
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    archive = subprocess.check_output(
        ["cpio", "-o", "-H", "newc", "--quiet"], input=b"init\nbusybox\nprogram\n", cwd=root
    )
    (disc / "initrd").write_bytes(archive)
    (disc / "isolinux.cfg").write_text(BOOT)
    shutil.copy(max(Path("/boot").glob("vmlinuz-*"), key=os.path.getmtime), disc / "linux")
    for part in LOADER:
        shutil.copy(part, disc)
    bootable = ["-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table"]
    subprocess.run(
        ["genisoimage", "-quiet", *bootable, "-o", folder / "disc.iso", disc], check=True
    )


def run(program):
    """Its output. The machine's files go beside it."""
    folder = program.parent
    make_disc(program, folder)
    (folder / "machine").write_text(MACHINE)
    (folder / "commands").write_text("continue\n")  # Debian's build starts in its debugger
    (folder / "serial").touch()
    ended = subprocess.run(
        ["bochs-bin", "-q", "-f", "machine", "-rc", "commands"],
        cwd=folder,
        env=os.environ | {"TERM": "dumb"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=3600,
        check=False,  # a triple fault is its only way out
    )
    printed = (folder / "serial").read_text()
    output, _, status = printed.rpartition("status ")
    if status.strip() != "0":
        raise RuntimeError(f"it printed:\n{printed[-2000:]}\nBochs logged:\n{ended.stderr[-2000:]}")
    return output
