import pytest

from tests.native.building import ROOT, run

NVCC = "sm_75\nsm_80\nsm_86\nsm_90\nsm_100\nsm_120\nsm_110\nsm_103\nsm_121\n"
CLANG = "Available CPUs:\n\tgfx9-4-generic\n\tgfx908\n\tgfx90a\n\tgfx942\n\tgfx1100\n"


@pytest.fixture
def choose(tmp_path):
    def choose(language, requested, supported):
        (tmp_path / "choose.cmake").write_text(f"""
            cmake_minimum_required(VERSION 3.25)
            include("{ROOT}/cmake/architectures.cmake")
            ferrule_{language}_architectures(chosen "{requested}" "{supported}")
            message(STATUS "${{chosen}}")
        """)
        return run("cmake", "-P", "choose.cmake", cwd=tmp_path).removeprefix("--").strip()

    return choose


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("", "80-real;90a-real;100-real;110-real;120-real;120-virtual"),
        ("native", "80-real;90a-real;100-real;110-real;120-real;120-virtual"),
        ("8.0 8.6;8.9, 10.0", "80-real;86-real;89-real;100-real"),
        ("7.5+PTX 8.6+PTX", "86-real;86-virtual"),
        ("9.0 9.0a 9.0", "90a-real"),
        ("9.0a+PTX 10.0a 12.0f", "90a-real;90-virtual;100a-real;120f-real"),
        ("Turing;Ampere Hopper", "80-real;86-real;86-virtual;90a-real;90-virtual"),
        ("Ampere+Tegra Ada", "87-real;89-real;89-virtual"),
        ("Blackwell", "100-real;103-real;120-real;121-real;121-virtual"),
        ("7.0 Volta+Tegra", ""),
    ],
)
def test_cuda_architectures(choose, requested, expected):
    assert choose("cuda", requested, NVCC) == expected


@pytest.mark.parametrize("entry", ["sm_90", "90", "hopper", "8.0+ptx"])
def test_a_misspelt_cuda_architecture_is_named(choose, entry):
    with pytest.raises(AssertionError) as raised:
        choose("cuda", f"8.0 {entry}", NVCC)
    assert f"TORCH_CUDA_ARCH_LIST has '{entry}'" in str(raised.value)


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("", "gfx90a;gfx942"),
        ("gfx908;gfx950 gfx1100,gfx950", "gfx950"),
        ("gfx90a:xnack-;gfx90a:xnack+", "gfx90a:xnack-;gfx90a:xnack+"),
        ("gfx1201", ""),
    ],
)
def test_hip_architectures(choose, requested, expected):
    assert choose("hip", requested, CLANG) == expected
