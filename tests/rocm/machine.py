"""A made-up machine: the files of AMD's driver, and a build of torch."""

from importlib.machinery import ModuleSpec

NODES = "sys/devices/virtual/kfd/kfd/topology/nodes"
MI250, MI300X, MI355X, RADEON, INTEGRATED = 90010, 90402, 90500, 110000, 100306


class Machine:
    """It starts with the driver, one CPU, no GPU, and torch for ROCm."""

    def __init__(self, monkeypatch, root):
        self.root, self._nodes = root, 0
        monkeypatch.setattr("ferrule_rocm.detection.ROOT", root)
        monkeypatch.setattr("ferrule_cuda.ROOT", root)
        torch = ModuleSpec("torch", None, origin=str(root / "torch/__init__.py"))
        monkeypatch.setattr("ferrule_rocm.detection.find_spec", lambda name: torch)
        for vendor in "ROCR", "HIP", "CUDA":
            monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES", raising=False)
        self.write("dev/kfd")
        self.write("proc/self/maps", "7f00-7f10 r-xp 0000 08:01 12 /torch/lib/libamdhip64.so\n")
        self.install_torch(hip="7.1.25424")
        self._add_node(cpu_cores_count=64, gfx_target_version=0, drm_render_minor=0)

    def write(self, name, text=""):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def install_torch(self, hip=None, cuda=None):
        text = f"cuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}\nxpu = 'x'\n"
        self.write("torch/version.py", text)

    def add_gpus(self, *versions, in_container=True):
        """The UUID of the GPU at node 1 is GPU-abc0000000000001, and so on."""
        for version in versions:
            minor, unique_id = 127 + self._nodes, (0xABC << 52) + self._nodes
            self._add_node(gfx_target_version=version, drm_render_minor=minor, unique_id=unique_id)
            if in_container:
                self.write(f"dev/dri/renderD{minor}")

    def _add_node(self, **properties):
        text = "".join(f"{name} {value}\n" for name, value in properties.items())
        self.write(f"{NODES}/{self._nodes}/properties", text)
        self._nodes += 1
