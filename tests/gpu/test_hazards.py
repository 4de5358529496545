import pytest

from tests.gpu import hazards

SASS = """
/*0000*/ {write} ;
/*0010*/ HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
/*0020*/ WARPGROUP.DEPBAR.LE gsb0, {pending:#x} ;
/*0030*/ @P0 BRA 0x0 ;
/*0040*/ EXIT ;
"""
TTGIR = """
%x = ttg.local_alloc : () -> !ttg.memdesc<{buffers}x16x64xbf16, #shared, #smem, mutable>
%0 = ttg.memdesc_index %x[%zero]
%1 = ttg.async_copy_global_to_local %pointers, %0 mask %live
scf.for
  %2 = ttg.memdesc_index %x[%turn]
  %3 = ttg.memdesc_trans %2
  %4 = ttng.warp_group_dot %w, %3, %sums
  %5:2 = ttng.warp_group_dot_wait %4, %3 {{pendings = {pending} : i32}}
  %6 = ttg.memdesc_index %x[%next]
  %7 = ttg.async_copy_global_to_local %pointers, %6 mask %live
"""


@pytest.mark.parametrize(
    ("write", "pending", "races"),
    [
        ("MOV R11, R2", 1, True),
        ("LDS.128 R8, [R2]", 1, True),
        ("LDS.128 R8, [R2]", 0, False),
        ("LDS.128 R4, [R8]", 1, False),
    ],
)
def test_a_write_to_the_last_turns_left_operand_is_found(write, pending, races):
    found = hazards.overwritten_registers(SASS.format(write=write, pending=pending))
    assert found == [f"0000 {write}"] * races


@pytest.mark.parametrize(
    ("buffers", "pending", "races"), [(1, 1, True), (2, 1, False), (1, 0, False)]
)
def test_a_ring_without_a_spare_buffer_is_found(buffers, pending, races):
    found = hazards.overwritten_buffers(TTGIR.format(buffers=buffers, pending=pending))
    assert found == ["%x"] * races
