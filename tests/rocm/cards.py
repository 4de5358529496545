"""AMD Instinct cards as ferrule-rocm describes them: an MI250's half, an MI300X and an MI355X."""

from ferrule_rocm.instinct import target_of

COMPUTE_UNITS = {"gfx90a": 104, "gfx942": 304, "gfx950": 256}
TARGETS = {name: target_of(name, count) for name, count in COMPUTE_UNITS.items()}
