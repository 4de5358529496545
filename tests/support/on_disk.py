"""Plugins that other processes find, in a folder that is put on their path."""

import textwrap


def install(folder, name, source):
    info = folder / f"ferrule_{name}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: ferrule-{name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[ferrule]\n{name} = ferrule_{name}\n")
    (folder / f"ferrule_{name}.py").write_text(textwrap.dedent(source))
    return folder
