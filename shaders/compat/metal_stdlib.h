// The part of Metal's vocabulary that the shaders use, in CUDA C++. A simdgroup is a warp.
#define device
#define thread
#define threadgroup
#define constant const
#define kernel __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INLINE __forceinline__

// CUDA has vector types of these names, without constructors or subscripts.
#define uint2 metal_uint2
#define uint4 metal_uint4
#define ulong2 metal_ulong2

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;

namespace metal {

template <typename A, typename B>
constexpr bool is_same_v = false;
template <typename A>
constexpr bool is_same_v<A, A> = true;

template <typename To, typename From>
inline To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

struct half {
  ushort bits;
  half() = default;
  explicit half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct bfloat {
  ushort bits;
  bfloat() = default;
  // In integers, because the conversion instruction needs Ampere.
  explicit bfloat(float value) {
    const uint word = as_type<uint>(value);
    bits = value != value ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return as_type<float>(uint(bits) << 16); }
};

struct alignas(4) half2 {
  half x, y;
};

struct alignas(8) uint2 {
  uint x, y;
  uint2() = default;
  uint2(uint x, uint y) : x(x), y(y) {}
};

struct alignas(16) uint4 {
  uint words[4];
  uint4() = default;
  uint4(uint x, uint y, uint z, uint w) : words{x, y, z, w} {}
  uint& operator[](uint i) { return words[i]; }
  uint operator[](uint i) const { return words[i]; }
};

struct ulong2 {
  ulong x, y;
  ulong2(ulong x, ulong y) : x(x), y(y) {}
};

// CUDA's own takes a double.
#define rsqrt rsqrtf
#define INFINITY as_type<float>(0x7F800000u)
#define NAN as_type<float>(0x7FC00000u)

// CUDA's own spends three more instructions on subnormal results, which an Apple GPU flushes too.
inline float flushed_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
#define exp2 flushed_exp2

// CUDA's are precise unless it is asked for fast maths.
namespace precise {
using ::cos;
using ::log;
using ::pow;
using ::sin;
using ::tanh;
}  // namespace precise

inline uint popcount(uint bits) {
  return __popc(bits);
}

constexpr uint WHOLE_WARP = 0xFFFFFFFFu;

template <typename T>
inline T simd_shuffle_xor(T value, ushort mask) {
  return __shfl_xor_sync(WHOLE_WARP, value, mask);
}

inline float simd_sum(float value) {
  UNROLL for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  }
  return value;
}

inline float simd_max(float value) {
  UNROLL for (int distance = 16; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  }
  return value;
}

// Ampere reduces integers in one instruction.
inline uint simd_sum(uint value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(WHOLE_WARP, value);
#else
  UNROLL for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  }
  return value;
#endif
}

inline uint simd_max(uint value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(WHOLE_WARP, value);
#else
  UNROLL for (int distance = 16; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  }
  return value;
#endif
}

enum class mem_flags { mem_threadgroup };

inline void threadgroup_barrier(mem_flags) {
  __syncthreads();
}

inline void simdgroup_barrier(mem_flags) {
  __syncwarp();
}

// The starts of a kernel's matrices, and the bytes of each that one threadgroup asks the cache for.
struct FirstReads {
  struct {
    long address, bytes;
  } matrices[3];
};

// From Hopper on, a kernel is launched while the one before it runs, and must wait before it
// touches memory. The compiler would move loads through restricted pointers above that wait.
#if __CUDA_ARCH__ >= 900
#define UNALIASED
inline void await_earlier_kernels(const FirstReads& reads) {
  UNROLL for (const auto& matrix : reads.matrices) {
    if (threadIdx.x != 0 || matrix.bytes == 0) continue;
    const long own = matrix.address + matrix.bytes * blockIdx.x;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(own), "r"(uint(matrix.bytes)));
  }
  asm volatile("griddepcontrol.wait;" ::: "memory");
  // Beside a large kernel, the next one's threadgroups would pile up on the cores that have room.
  if (gridDim.x * blockDim.x <= 32768) asm volatile("griddepcontrol.launch_dependents;");
}
#else
#define UNALIASED __restrict__
inline void await_earlier_kernels(const FirstReads&) {}
#endif

// A generated entry point hands over its arguments in these, so it need not know their types.
struct BoundBuffer {
  void* address;
  template <typename T>
  operator T*() const {
    return static_cast<T*>(address);
  }
};

template <uint COUNT>
struct BoundParams {
  long values[COUNT];
  template <typename Params>
  operator Params() const {
    return as_type<Params>(*this);
  }
};

template <uint COUNT>
struct BoundNumbers {
  FirstReads reads;
  BoundParams<COUNT> params;
};

}  // namespace metal
