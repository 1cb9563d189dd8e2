"""Geometries, which cut a product among threadgroups, and each kind of GPU's choice of them.

A geometry is right at any shape; only speed differs. Tuning tries the further ones of
_device/candidates.py.
"""

from dataclasses import dataclass, field, replace

from .launch import LANES


@dataclass(frozen=True)
class MatVec:
    """See qmv.metal."""

    tokens: int
    rows: int
    simdgroups: int
    sharers: int = 1
    # Runs that a lane decodes at once, where the format's own dot is not used.
    runs: int = 2

    @property
    def threads(self) -> int:
        return self.simdgroups * LANES

    @property
    def group_rows(self) -> int:
        return self.simdgroups // self.sharers * self.rows

    @property
    def takes_tokens_singly(self) -> bool:
        return self.tokens == 1


@dataclass(frozen=True)
class MatVecInTurn(MatVec):
    """Each of its tokens gets the arithmetic of a lone one, and they share only the loads."""

    registers: int = 128
    # Whether a launch before it prepares the tokens, which each simdgroup would otherwise do again.
    is_prepared: bool = False

    @property
    def takes_tokens_singly(self) -> bool:
        return True


@dataclass(frozen=True)
class Tiled:
    """See qmm.metal."""

    tokens: int
    rows: int
    depth: int
    simd_tokens: int
    simd_rows: int
    splits: int = 1
    # The planner splits K until there are about this many threadgroups.
    busy_groups: int = 0
    # A key of bodies.UNITS.
    units: str = "simdgroup"
    # Simdgroups that split K for the same outputs. Only fragments can.
    sharers: int = 1

    @property
    def threads(self) -> int:
        return (
            (self.tokens // self.simd_tokens) * (self.rows // self.simd_rows) * self.sharers * LANES
        )


@dataclass(frozen=True)
class TiledInTurn(Tiled):
    """One tile for several matrices, with the splits of K that each would have alone."""

    each_splits: tuple[int, ...] = ()


@dataclass(frozen=True)
class Attention:
    """See kv_attend.metal and kv_attend_tile.metal."""

    # The most query heads that share a read.
    heads: int
    simdgroups: int
    # The most words of codes that a lane loads at once, beside the sums of four heads.
    words: int
    # The sequence is split until there are about this many threadgroups.
    busy_groups: int
    # From this many tokens, queries go in tiles.
    tiled_tokens: int
    # The most panels of the result that a lane's registers hold.
    panels: int
    busy_tiles: int
    # Whether the matrix units keep all of float32's digits. If not, such queries are never tiled.
    has_exact_tiles: bool = True


@dataclass(frozen=True)
class TokenAttention:
    """See float_attend.metal."""

    simdgroups: int
    # The 16-bit positions that a lane loads at once, where 1, 2, 4... query heads share them.
    depths: tuple[int, ...]
    # A sequence of up to this many rounds is not worth a launch to merge its splits.
    unsplit_rounds: int
    # A longer one is split until there are about this many threadgroups.
    busy_groups: int
    registers: int = 128


@dataclass(frozen=True)
class QueryTile:
    """See float_tile.h."""

    rows: int
    simd_rows: int
    sharers: int
    block: int
    panel: int
    registers: int = 128

    @property
    def threads(self) -> int:
        return self.rows // self.simd_rows * self.sharers * LANES


@dataclass(frozen=True)
class TileAttention:
    """See float_attend_tile.metal."""

    # By rising rows. Of those with the same rows, the first that fits the heads is taken.
    tiles: tuple[QueryTile, ...]
    # The threadgroup memory that a tile may take, and the sums that a lane's registers hold.
    memory_bytes: int
    lane_sums: int
    # How much of a product's depth is unrolled. On an Apple GPU each load's address has a register.
    step: int
    # Whether a lane has the registers to load a panel while it multiplies the one before.
    loads_ahead: bool
    # Up to this many positions are not worth a launch to merge their splits.
    unsplit_positions: int
    # More are split until there are about this many threadgroups.
    busy_groups: int


Geometry = MatVec | Tiled

# One simdgroup, few registers, no barrier, and no format's own `dot`.
PLAINEST_MAT_VEC = MatVec(tokens=2, rows=2, simdgroups=1, runs=1)


@dataclass(frozen=True, eq=False)
class Profile:
    name: str
    # The folder in shaders/ that `#include "target/..."` means.
    primitives: str

    one_token: MatVec
    # For matrices of up to `few_rows` rows, which would leave most of the GPU idle.
    slim: MatVec
    few_rows: int
    unquantised: MatVec
    # By tokens a tile, from two up.
    few_tokens: tuple[MatVec, ...]
    # The most tokens that go to a mat-vec.
    mat_vec_tokens: int
    # K is shared among simdgroups until there are this many, but no share is shorter than
    # `share_values`.
    busy_simdgroups: int
    share_values: int

    # By rising tokens a tile.
    tiles: tuple[Tiled, ...]

    expert_mat_vec: MatVec
    # From this many entries an expert, they are sorted into tiles.
    sorted_entries: float
    expert_tiles: tuple[Tiled, ...]

    attention: Attention
    token_attention: TokenAttention = field(repr=False)
    tile_attention: TileAttention = field(repr=False)

    # For one token where `one_token` would run short of registers. See _ops/joint_problem.py.
    crowded: MatVec | None = None
    # For sequences that must each get the bits of a lone one, if a thread has the registers for it.
    # Otherwise each has threadgroups of its own, and all but the first find the weights in cache.
    in_turn: MatVecInTurn | None = field(default=None, repr=False)
    # Long shares of K make few, slow threadgroups, the last of which leave cores idle.
    longest_share: int | None = None
    # The tokens that a tile of fragments may have, if the GPU has them.
    fragment_tokens: tuple[int, ...] = ()
    # Tiles for nvidia/warpgroups.h, by rising tokens, if the GPU has its instructions.
    warpgroup_tiles: tuple[Tiled, ...] = ()
    expert_warpgroup_tiles: tuple[Tiled, ...] = ()
    # Above this many tokens the vendor's matmul beats `tiles`.
    shader_tokens: int | None = None
    # How many run threadgroups, where that is known. A mat-vec is then cut to fill them evenly.
    cores: int | None = None
    # What registers.py may give a mat-vec's thread, where the compiler cannot be told a limit.
    registers: int | None = None
    # Whether codes may be read as subnormal halves. See half_codes.h.
    subnormal_halves: bool = False
    # Otherwise bfloat16 costs an instruction to widen, and simdgroup matrices take float32 for it.
    native_bfloat: bool = True


# For an M1 or M2: MLX's and ggml's shapes, adjusted by `make apple-cost`. No figure here was
# measured on an Apple GPU. _device/apple_gpus.py says how others differ.
APPLE = Profile(
    name="apple",
    primitives="portable",
    one_token=MatVec(tokens=1, rows=4, simdgroups=2),
    slim=MatVec(tokens=1, rows=2, simdgroups=1),
    few_rows=256,
    unquantised=MatVec(tokens=1, rows=2, simdgroups=4, sharers=4, runs=1),
    few_tokens=tuple(
        MatVec(tokens, rows=min(5, LANES // tokens), simdgroups=2, runs=2 if tokens <= 4 else 1)
        for tokens in range(2, 9)
    ),
    mat_vec_tokens=8,
    busy_simdgroups=2048,
    share_values=4096,
    tiles=(
        Tiled(tokens=8, rows=64, depth=32, simd_tokens=8, simd_rows=32, busy_groups=256),
        Tiled(tokens=16, rows=64, depth=32, simd_tokens=16, simd_rows=32, busy_groups=256),
        Tiled(tokens=32, rows=64, depth=32, simd_tokens=16, simd_rows=32, busy_groups=128),
    ),
    expert_mat_vec=MatVec(tokens=1, rows=4, simdgroups=2),
    sorted_entries=4,
    expert_tiles=(
        Tiled(tokens=16, rows=32, depth=32, simd_tokens=16, simd_rows=16),
        Tiled(tokens=32, rows=64, depth=32, simd_tokens=16, simd_rows=32),
    ),
    attention=Attention(
        4, simdgroups=4, words=12, busy_groups=256, tiled_tokens=8, panels=2, busy_tiles=256
    ),
    token_attention=TokenAttention(4, depths=(4, 4), unsplit_rounds=4, busy_groups=256),
    tile_attention=TileAttention(
        tiles=(
            QueryTile(8, simd_rows=8, sharers=4, block=64, panel=64),
            QueryTile(8, simd_rows=8, sharers=4, block=64, panel=32),
            QueryTile(16, simd_rows=16, sharers=4, block=64, panel=64),
            QueryTile(16, simd_rows=16, sharers=4, block=64, panel=32),
            QueryTile(32, simd_rows=16, sharers=2, block=64, panel=64),
            QueryTile(32, simd_rows=16, sharers=2, block=32, panel=64),
        ),
        memory_bytes=32 << 10,
        lane_sums=32,
        step=16,
        loads_ahead=False,
        unsplit_positions=128,
        busy_groups=128,
    ),
    # Of 255, which leaves room for the estimate's error.
    registers=244,
    subnormal_halves=True,
    native_bfloat=False,
)

# Apple's, for each way of using Metal 4's matmul2d. The larger tile is the one that MLX ships.
APPLE_TENSOR = {
    units: replace(
        APPLE,
        name=f"apple_{units}",
        native_bfloat=True,
        tiles=(
            Tiled(32, 64, 32, simd_tokens=16, simd_rows=32, busy_groups=128, units=units),
            Tiled(64, 64, 32, simd_tokens=32, simd_rows=32, busy_groups=128, units=units),
        ),
        expert_tiles=(
            Tiled(16, 64, 32, simd_tokens=16, simd_rows=32, units=units),
            Tiled(64, 64, 32, simd_tokens=32, simd_rows=32, units=units),
        ),
    )
    for units in ("staged", "direct")
}


def earlier_profiles(profile: Profile) -> list[Profile]:
    """As earlier releases had it, since users' tuned profiles hold what those would offer."""
    if profile.primitives != APPLE.primitives:
        # Several matrices of one input took mat-vecs even where one alone took fragments.
        return [replace(profile, fragment_tokens=())]
    first = replace(
        profile,
        few_tokens=tuple(MatVec(tokens, rows=4, simdgroups=2) for tokens in range(2, 6)),
        tiles=tuple(tile for tile in profile.tiles if tile.tokens >= 32),
        registers=None,
        native_bfloat=True,
    )
    return [first]


# Measured on an H200.
NVIDIA = Profile(
    name="nvidia",
    primitives="nvidia",
    one_token=MatVec(tokens=1, rows=8, simdgroups=4),
    slim=MatVec(tokens=1, rows=2, simdgroups=1),
    few_rows=1024,
    unquantised=MatVec(tokens=1, rows=2, simdgroups=4, sharers=4, runs=1),
    few_tokens=tuple(MatVec(tokens=tokens, rows=4, simdgroups=4) for tokens in range(2, 9)),
    mat_vec_tokens=8,
    busy_simdgroups=2048,
    share_values=1024,
    tiles=(
        Tiled(tokens=16, rows=64, depth=128, simd_tokens=16, simd_rows=16, busy_groups=1024),
        Tiled(tokens=32, rows=64, depth=128, simd_tokens=32, simd_rows=16, busy_groups=1024),
        Tiled(tokens=64, rows=64, depth=128, simd_tokens=32, simd_rows=32, busy_groups=512),
        Tiled(tokens=128, rows=128, depth=64, simd_tokens=64, simd_rows=64, busy_groups=264),
    ),
    expert_mat_vec=MatVec(tokens=1, rows=8, simdgroups=4),
    sorted_entries=2.5,
    expert_tiles=(
        Tiled(tokens=16, rows=64, depth=128, simd_tokens=16, simd_rows=16),
        Tiled(tokens=32, rows=64, depth=128, simd_tokens=32, simd_rows=16),
        Tiled(tokens=64, rows=128, depth=64, simd_tokens=64, simd_rows=32),
    ),
    attention=Attention(
        4,
        simdgroups=8,
        words=16,
        busy_groups=264,
        tiled_tokens=8,
        panels=4,
        busy_tiles=264,
        has_exact_tiles=False,
    ),
    token_attention=TokenAttention(8, depths=(8, 4, 4), unsplit_rounds=2, busy_groups=256),
    tile_attention=TileAttention(
        tiles=tuple(
            QueryTile(rows, simd_rows, sharers, 64, panel, registers=255)
            for rows, simd_rows, sharers in ((16, 16, 4), (32, 32, 4), (64, 32, 2))
            for panel in (128, 64)
        ),
        memory_bytes=48 << 10,
        lane_sums=128,
        step=128,
        loads_ahead=True,
        unsplit_positions=128,
        busy_groups=264,
    ),
    crowded=MatVec(tokens=1, rows=4, simdgroups=4),
    in_turn=MatVecInTurn(tokens=4, rows=4, simdgroups=4, registers=128, is_prepared=True),
    longest_share=4096,
    fragment_tokens=(8, 16, 32),
    shader_tokens=128,
)

_HOPPER_CORES = 132


def _warpgroups(tokens: int, rows: int, sharers: int = 1) -> Tiled:
    shape = (tokens, rows, 256, tokens, 16)
    return Tiled(*shape, busy_groups=_HOPPER_CORES, units="warpgroups", sharers=sharers)


HOPPER = replace(
    NVIDIA,
    name="hopper",
    warpgroup_tiles=(
        *(_warpgroups(tokens, 128, sharers=2) for tokens in (16, 32, 64)),
        *(_warpgroups(tokens, 256) for tokens in (96, 128)),
        *(_warpgroups(tokens, 128) for tokens in (160, 192, 224, 256)),
    ),
    expert_warpgroup_tiles=(_warpgroups(32, 128), _warpgroups(64, 256)),
    cores=_HOPPER_CORES,
    tile_attention=replace(NVIDIA.tile_attention, memory_bytes=112 << 10),
)
