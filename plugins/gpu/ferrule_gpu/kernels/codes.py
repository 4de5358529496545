"""Reads tiles of a quantised matrix, which packing.py lays out, and widens them in registers.

FORM is its `Format`. W and Scales point at one matrix of N rows and K columns, and a tile is its
rows `n` and BK columns from `start` on. Tiles reach as far as a multiple of STEP.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda


@triton.constexpr_function
def stored(columns, form):
    """The elements of W that hold so many columns."""
    return columns // 8 if form is not None and form.codes in ("int4", "fp4") else columns


@triton.constexpr_function
def word_span(columns, form):
    """The columns that one word of Scales serves, in a row of so many."""
    return (form.group or columns) * (4 if form.codes == "fp4" else 1)


@triton.constexpr_function
def row_words(columns, form):
    return -(-columns // word_span(columns, form))


@triton.constexpr_function
def shortfall(dtype, form):
    """How many times too small `widen` leaves the weights. For fp4 that lets one factor serve
    as both unit and scale, for scales up to 2 ** 33."""
    return 2.0**32 if form.codes == "fp4" and dtype == tl.bfloat16 else 1.0


@triton.jit
def load_codes(
    W, n, start, K: tl.constexpr, BK: tl.constexpr, STEP: tl.constexpr, FORM: tl.constexpr
):
    first = tl.multiple_of(start // (BK // stored(BK, FORM)), stored(BK, FORM))
    k = first + tl.arange(0, stored(BK, FORM))[None, :]
    pointers = W + n.to(tl.int64)[:, None] * stored(K, FORM) + k
    if K % STEP == 0:
        return tl.load(pointers)
    else:
        return tl.load(pointers, mask=k < stored(K, FORM), other=0.0)


@triton.jit
def load_scales(
    Scales,
    n,
    start,
    N: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
    FORM: tl.constexpr,
    LEAST: tl.constexpr,
):
    """A word for each of a tile's equal parts, of which there are at LEAST so many."""
    if FORM.group is None:
        return tl.load(Scales + n[:, None])
    else:
        SPAN: tl.constexpr = word_span(K, FORM)
        PARTS: tl.constexpr = LEAST if BK < LEAST * SPAN else BK // SPAN
        word = (start + BK // PARTS * tl.arange(0, PARTS)[None, :]) // SPAN
        return tl.load(Scales + tl.minimum(word, row_words(K, FORM) - 1) * N + n[:, None])


@triton.jit
def widen(codes, words, start, DTYPE: tl.constexpr, FORM: tl.constexpr):
    """Bits are moved into place, as instructions that convert integers are slow."""
    BN: tl.constexpr = codes.shape[0]
    PARTS: tl.constexpr = words.shape[1]
    BK: tl.constexpr = codes.shape[1] * 8 // stored(8, FORM)
    words = words[:, :, None]
    if FORM.codes == "fp4":
        first = (start if BK < 128 else 0) + BK // PARTS * tl.arange(0, PARTS)[None, :, None]
        byte = first // 32 % 4 + tl.arange(0, BK // PARTS // 2)[None, None, :] // 16
        words = (words >> 8 * byte & 0xFF) << 23
    if FORM.zeros:
        words, zeros = words & -256, words << 24 >> 24
    else:
        zeros = tl.full((1, 1, 1), 8 if FORM.codes == "int4" else 0, tl.int32)
    scales = words.to(tl.float32, bitcast=True)
    if codes.dtype == tl.int32:
        pairs = codes[:, :, None] >> 4 * tl.arange(0, 4)[None, None, :]
        pairs = tl.reshape(pairs, (BN, PARTS, BK // PARTS // 2))
        weights = _widen_pairs(pairs, scales, zeros, DTYPE, FORM)
    else:
        weights = widen_bytes(tl.reshape(codes, (BN, PARTS, BK // PARTS)), scales, zeros).to(DTYPE)
    return tl.reshape(weights, (BN, BK))


@triton.jit
def deal(tile):
    """Reorders the columns, for a product whose input has `dealt_columns`.

    NVIDIA's product with 8 rows deals four columns to each of four threads in turn. This way each
    gets 32 neighbours, in one load. Word by word, eight rows of W would queue for the same bank.
    """
    dealt = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 128, 4, 8, 4))
    return tl.reshape(tl.permute(dealt, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def dealt_columns(BK: tl.constexpr):
    k = tl.arange(0, BK)[None, :]
    k = k // 128 * 128 + k // 4 % 4 * 32 + k // 16 % 8 * 4 + k % 4
    return tl.max_contiguous(tl.multiple_of(k, (1, 4)), (1, 4))


@triton.jit
def widen_bytes(codes, scales, zeros):
    if codes.dtype == tl.int8:
        bits = codes.to(tl.uint8, bitcast=True).to(tl.int16) ^ 0x6480  # 1152 more, as float16
        counts = bits.to(tl.float16, bitcast=True).to(tl.float32)
        return (counts - (zeros + 1152).to(tl.float32)) * scales
    elif codes.dtype == tl.float8e4nv:
        return codes.to(tl.float16).to(tl.float32) * scales
    else:  # fp8 that the card cannot read, as float16 of 2 ** -8 times the value
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        return bits.to(tl.float16, bitcast=True).to(tl.float32) * (scales * 256)


@triton.jit
def _widen_pairs(pairs, scales, zeros, DTYPE: tl.constexpr, FORM: tl.constexpr):
    """Two columns at once: the lowest nibble of each half becomes a number in DTYPE, and
    (number * unit + offset) * scale is the weight."""
    BF16: tl.constexpr = tl.bfloat16 == DTYPE
    zero = tl.zeros((1, 1, 1), tl.float32)
    if FORM.codes == "int4":  # the end of a power of two whose last bit is worth one
        bits = _nibbles_in(pairs, 0x43004300 if BF16 else 0x64006400)
        unit, offsets = 1.0, ((-128 if BF16 else -1024) - zeros).to(tl.float32)
    else:  # the sign, the last two bits of the exponent and the first of the fraction
        pairs &= 0x000F000F
        bits = (pairs * 0x1040 & ~0x7E3F7E3F) if BF16 else (pairs << 12 | pairs << 9) & ~0x71FF71FF
        unit, offsets = 2.0**126 / shortfall(DTYPE, FORM) if BF16 else 2.0**14, zero
    if is_cuda():
        if shortfall(DTYPE, FORM) > 1:
            scales *= unit
        else:
            bits = _multiply_add(bits, zero + unit, offsets, DTYPE)
        return _halves(_multiply_add(bits, scales, zero, DTYPE), DTYPE)
    else:
        values = _halves(bits, DTYPE).to(tl.float32) * unit + offsets[:, :, :, None]
        return (values * scales[:, :, :, None]).to(DTYPE)


@triton.jit
def _nibbles_in(pairs, BITS: tl.constexpr):
    """NVIDIA has one instruction for this, where the compiler would use four."""
    if is_cuda():
        operands = [pairs, tl.full(pairs.shape, BITS, tl.int32)]
        code: tl.constexpr = "lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;"
        return tl.inline_asm_elementwise(code, "=r,r,r", operands, tl.int32, True, 1)
    else:
        return pairs & 0x000F000F | BITS


@triton.jit
def _multiply_add(pairs, factors, terms, DTYPE: tl.constexpr):
    """On both halves. Left to itself, the compiler shuffles them into other pairs and back."""
    code: tl.constexpr = (
        "fma.rn.bf16x2 $0, $1, $2, $3;" if tl.bfloat16 == DTYPE else "fma.rn.f16x2 $0, $1, $2, $3;"
    )
    operands = [pairs, _doubled(factors, DTYPE), _doubled(terms, DTYPE)]
    return tl.inline_asm_elementwise(code, "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def _doubled(x, DTYPE: tl.constexpr):
    return x.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def _halves(pairs, DTYPE: tl.constexpr):
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
