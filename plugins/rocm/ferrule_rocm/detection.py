"""Finds AMD GPUs in the driver's files, since asking the runtime would start it."""

import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
_INTEGRATED = re.compile(r"gfx(90[29c]|1013|103[356]|1103|115\d)")


class Gpu(NamedTuple):
    number: int
    architecture: str
    uuid: str


def find_devices() -> tuple[list[str], str]:
    """The numbers of the GPUs that HIP will see, and why there may be none."""
    if not (ROOT / "dev/kfd").exists():
        return [], "there is no /dev/kfd"
    gpus = list(_gpus())
    if not gpus:
        return [], "/dev/kfd has no GPU with a device file in /dev/dri"
    # HIP chooses among those that ROCr leaves, and obeys CUDA's variable unless its own is set.
    chooser = "HIP" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA"
    for variable in "ROCR_VISIBLE_DEVICES", f"{chooser}_VISIBLE_DEVICES":
        if variable in os.environ and not (gpus := _chosen(gpus, os.environ[variable])):
            return [], f"{variable}={os.environ[variable]!r} hides every GPU"
    if all(_INTEGRATED.fullmatch(gpu.architecture) for gpu in gpus) and not torch_is_for_rocm():
        return [], f"{gpus[0].architecture} is integrated graphics, and torch is not built for ROCm"
    return [str(gpu.number) for gpu in gpus], ""


def torch_is_for_rocm() -> bool:
    """`torch.version.hip`, without importing torch."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    source = Path(spec.origin).with_name("version.py").read_text()
    return re.search(r"^hip\b.*= *['\"]", source, re.MULTILINE) is not None


def _gpus() -> Iterator[Gpu]:
    """In the runtime's order. A container lists the host's GPUs, but cannot open them all."""
    nodes = (ROOT / "sys/devices/virtual/kfd/kfd/topology/nodes").glob("[0-9]*")
    described = map(_properties, sorted(nodes, key=lambda node: int(node.name)))
    usable = (
        node
        for node in described
        if node.get("gfx_target_version")  # a CPU has 0
        and (ROOT / f"dev/dri/renderD{node['drm_render_minor']}").exists()
    )
    for number, node in enumerate(usable):
        version = node["gfx_target_version"]
        architecture = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
        yield Gpu(number, architecture, f"GPU-{node.get('unique_id', 0):016x}")


def _properties(node: Path) -> dict[str, int]:
    try:
        lines = (node / "properties").read_text().splitlines()
    except OSError:
        return {}
    return {name: int(value) for name, value in map(str.split, lines)}


def _chosen(gpus: list[Gpu], listing: str) -> list[Gpu]:
    """By index or by the start of a UUID, up to the first entry that names no further GPU."""
    chosen: list[Gpu] = []
    for entry in map(str.strip, listing.split(",")):
        named = [
            gpu
            for index, gpu in enumerate(gpus)
            if entry == str(index) or (entry[4:] and gpu.uuid.lower().startswith(entry.lower()))
        ]
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    return chosen
