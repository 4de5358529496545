"""Builds stand-ins for CANN's libraries, from what the installed torch_npu wheel asks of them.

runtime.cpp has the functions that need behaviour. Every other one just reports success.
"""

import re
import subprocess
from importlib import metadata
from pathlib import Path

_OPENED_LATE = {"libopapi.so", "libnnopbase.so"}
_SYSTEM = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|ld-linux")
_LINKED = re.compile(r"(acl|rt|Hccl|Msprof)[A-Za-z]\w+$|_ZN3atb")
_LOOKED_UP = re.compile(rb"(?<=\0)(?:acl|Hccl|Atb)[A-Za-z]\w+(?=\0)")
_KERNEL = re.compile(r"(aclnn|Atb|aclopCompileAndExecute)(?!.*WorkspaceSize$)")


def build(folder: Path) -> None:
    libraries, functions = _scan()
    head = "void rig_note_kernel(const char *); void *rig_atb_object(void);"
    (folder / "stubs.c").write_text("\n".join([head, *map(_stub, sorted(functions)), ""]))
    stubs, runtime = folder / "stubs.o", folder / "librig_runtime.so"
    _run("gcc", "-fPIC", "-c", folder / "stubs.c", "-o", stubs)
    flags = "-std=c++17", "-Wall", "-Werror", "-fPIC", "-shared", f"-Wl,-soname,{runtime.name}"
    _run("g++", *flags, Path(__file__).with_name("runtime.cpp"), stubs, "-o", runtime)
    for name in libraries:  # each is empty, and depends on the runtime
        _run("gcc", "-shared", f"-Wl,-soname,{name},--no-as-needed", runtime, "-o", folder / name)


def _scan() -> tuple[set[str], set[str]]:
    """The libraries and the functions that CANN would provide."""
    wheel = _folder_of("torch_npu")
    binaries = [*wheel.glob("_C.*.so"), *wheel.glob("lib/*.so")]
    present = {path.name for path in [*binaries, *_folder_of("torch").glob("lib/*")]}
    libraries = set(_OPENED_LATE)
    wanted: set[str] = set()
    defined: set[str] = set()
    for binary in binaries:
        needed = re.findall(r"NEEDED.*\[(.+)\]", _run("readelf", "-d", binary))
        libraries |= {name for name in needed if name not in present and not _SYSTEM.match(name)}
        for line in _run("nm", "-D", binary).splitlines():
            kind, name = line.split()[-2:]
            if _LINKED.match(name):
                (wanted if kind == "U" else defined).add(name)
        wanted |= {name.decode() for name in _LOOKED_UP.findall(binary.read_bytes())}
    # The linker merges strings, so one name of a pair can hide in the other.
    wanted |= {name.removesuffix("GetWorkspaceSize") for name in wanted}
    return libraries, wanted - defined


def _stub(name: str) -> str:
    if re.match(r"_ZN3atb\d+Create(Operation|Context)", name):
        parameters = "void *param, void **out" if "CreateOperation" in name else "void **out"
        return f"long {name}({parameters}) {{ *out = rig_atb_object(); return 0; }}"
    note = f'rig_note_kernel("{name}"); ' if _KERNEL.match(name) else ""
    return f"__attribute__((weak)) long {name}(void) {{ {note}return 0; }}"


def _folder_of(package: str) -> Path:
    return Path(str(metadata.distribution(package).locate_file(package)))


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
