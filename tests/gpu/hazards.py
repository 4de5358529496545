"""Finds operands that are overwritten while Hopper's asynchronous matrix instruction reads them.

Triton and its assembler both let that happen, and the results are then wrong only now and then.
"""

import re

_WRITE = re.compile(r"(?!BAR|FCHK|WARPSYNC)(\S+) (?:P[0-6T], )?R(\d+)")
_WIDTHS = {4: r"\.128|LDSM.*\.4|HMMA.*F32", 2: r"\.64|\.WIDE|LDSM.*\.2|CS2R$"}


def overwritten_registers(sass):
    """The instructions that write to a running product's left operand, on any path."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/ +(@\S+ )?(.*?) ?;", sass)
    code = {int(address, 16): (guard, text) for address, guard, text in lines}
    found, seen, paths = set(), set(), [(0, ((),))]
    while paths:
        address, groups = state = paths.pop()  # the last group is not yet committed
        if state in seen or address not in code:
            continue
        seen.add(state)
        guard, text = code[address]
        if "GMMA" in text:
            left = re.search(r"R(\d+)\S*, gdesc", text.partition(",")[2])
            held = range(int(left[1]), int(left[1]) + 4) if left else ()
            groups = *groups[:-1], (*groups[-1], *held), *[()] * ("gsb0" in text)
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", text):
            groups = groups[-1 - int(wait[1], 16) :]
        elif any(register in group for register in _written(text) for group in groups):
            found.add(f"{address:04x} {text}")
        if jump := re.match(r"BRA.* (0x\w+)", text):
            paths.append((int(jump[1], 16), groups))
        if guard or not re.fullmatch(r"EXIT|BRA 0x\w+", text):
            paths.append((address + 16, groups))
    return sorted(found)


def _written(text):
    if not (write := _WRITE.match(text)):
        return ()
    width = next((n for n, pattern in _WIDTHS.items() if re.search(pattern, write[1])), 1)
    return range(int(write[2]), int(write[2]) + width)


def overwritten_buffers(ttgir):
    """The rings of shared memory that a loop refills under a running product.

    That is safe only if the ring has a buffer more than the copies that fill it before the loop.
    """
    rings, sizes, copies, running, found = {}, {}, {}, [], set()
    for line in ttgir.splitlines():
        result, *operands = re.findall(r"%\w+", line) or [None]
        if ring := re.search(r"ttg.local_alloc +: \(\) -> !ttg.memdesc<(\d+)x", line):
            rings[result], sizes[result], copies[result] = result, int(ring[1]), 0
        elif "ttg.memdesc_" in line:
            rings[result] = rings.get(operands[0])
        elif wait := re.search(r"warp_group_dot_wait.*pendings = (\d+)", line):
            running = running[max(len(running) - int(wait[1]), 0) :]
        elif "ttng.warp_group_dot " in line:
            running.append({rings.get(operand) for operand in operands[:2]})
        elif re.search(r"async_(tma_)?copy_global_to_local", line):
            for ring in {rings.get(operand) for operand in operands} - {None}:
                copies[ring] += 1
                if copies[ring] > sizes[ring] and any(ring in read for read in running):
                    found.add(ring)
    return sorted(found)
