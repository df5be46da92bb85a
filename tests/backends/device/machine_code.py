"""Reads a compiled Triton kernel's machine code."""

import re
import subprocess
import tempfile

import triton

WRITES_NO_REGISTER = ("ST", "LDGSTS", "ISETP", "R2UR", "FSETP", "BAR", "WARPSYNC", "R2P")


def describe(kernel):
    usage, ptx = _inspect(kernel, triton.knobs.nvidia.cuobjdump, "-res-usage"), kernel.asm["ptx"]
    spilled = int(re.search(r"STACK:(\d+)", usage)[1])
    tensor_cores = sorted(set(re.findall(r"\b(wgmma|mma|tcgen05)\.(?:mma|sync)", ptx)))
    body = ""
    if spilled or tensor_cores:
        body = hot_loop(_inspect(kernel, triton.knobs.nvidia.nvdisasm, "--print-code"))
    loop = instructions(body)
    buffers = re.findall(r"alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d\d+x(\w+)", kernel.asm["ttgir"])
    # A wgmma keeps one block of floats busy. Bytes reach it through registers.
    free = [int(count) - ("wgmma" in tensor_cores and kind != "i8") for count, kind in buffers]
    return {
        "kernel": kernel.name,
        "triton": triton.__version__,
        "shared_memory": kernel.metadata.shared,
        "tensor_memory": kernel.metadata.tmem_size,  # columns
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": spilled,
        "hot_instructions": len(loop),
        "hot_spills": sum(line.startswith(("LDL", "STL")) for line in loop),
        "narrow_copies": sum(bool(re.match(r"LDGSTS(?!\S*128)", line)) for line in loop),
        "masked_scores": count_masks(body),
        "always_masked_scores": count_masks(unskippable(body)),
        "hazards": len(hazards(loop)) + len(tensor_memory_hazards(ptx)),
        "tensor_cores": tensor_cores,
        "copies_async": "cp.async" in ptx,
        "blocks_ahead": max(free, default=0),  # of its large operands, in shared memory
        "converts_fp8": bool(re.search(r"cvt\.\S*e4m3", ptx)),
        "multiplies_fp8": bool(re.search(r"mma\.\S*(e4m3|f8f6f4)", ptx)),
    }


def _inspect(kernel, tool, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([tool.path, option, file.name], text=True)


def hot_loop(code):
    """The innermost loop that uses tensor cores, or else all the code."""
    loops = re.findall(r"(?=^(\.L_x_\d+):(.*?)BRA[^;]*`\(\1\))", code, re.DOTALL | re.MULTILINE)
    return min((body for _, body in loops if "MMA" in body), key=len, default=code)


def instructions(code):
    return re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z].*?) ?;", code)


def unskippable(code):
    """Without whatever a forward branch jumps over."""
    return re.sub(r"BRA[^;]*`\((\.L_x_\d+)\).*?^\1:", ";", code, flags=re.DOTALL | re.MULTILINE)


def count_masks(code):
    return len(re.findall(r"FSEL[^;]*-INF", code))


def hazards(loop):
    """Writes to a wgmma's input registers before the wait that retires it. PTX forbids them."""
    in_flight, group = [], set()
    for _ in range(3):  # until what one turn leaves in flight has settled
        found = []
        for instruction in loop:
            name = instruction.split()[0]
            if name.startswith("HGMMA"):
                if inputs := re.match(r"\S+ R\d+, R(\d+)", instruction):
                    group |= _registers(inputs[1], 4)
                if "gsb0" in instruction:
                    in_flight, group = [*in_flight, group], set()
            elif name.startswith("WARPGROUP.DEPBAR"):
                kept = int(instruction.split(",")[1], 16)
                in_flight = in_flight[-kept:] if kept else []
            elif target := re.match(r"\S+ (?:P\w+, )?R(\d+)", instruction):
                written = _registers(target[1], _width(name))
                if not name.startswith(WRITES_NO_REGISTER) and any(written & g for g in in_flight):
                    found.append(instruction)
    return found


def tensor_memory_hazards(ptx):
    """Products that can follow a use of tensor memory with no barrier between.

    One warp starts a product for all, so it may overwrite sums that another has yet to read.
    """
    jumps = r"^\$L__\w+:|(?:@!?%p\d+ )?bra\S*\s+\$L__\w+"
    steps = re.findall(jumps + r"|bar(?:rier)?\.sync|tcgen05\.(?:mma|ld|st)", ptx, re.MULTILINE)
    reached, ahead = set(), [at for at, step in enumerate(steps) if step.endswith((".ld", ".st"))]
    while ahead:
        at = ahead.pop()
        if at in reached or at == len(steps) or steps[at].endswith(".sync"):
            continue
        reached.add(at)
        if "bra" in steps[at]:
            ahead.append(steps.index(steps[at].split()[-1] + ":"))
        if not steps[at].startswith("bra"):
            ahead.append(at + 1)
    return [at for at in reached if steps[at].endswith(".mma")]


def _registers(first, count):
    return set(range(int(first), int(first) + count))


def _width(name):
    if name.startswith("LDSM") and name.endswith((".2", ".4")):
        return int(name[-1])
    if ".128" in name:
        return 4
    return 2 if ".64" in name or "WIDE" in name or name.startswith("CS2R") else 1
