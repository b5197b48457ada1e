// cuFFT. PyTorch allocates the work area that a plan asks for.
#include "vgpu/api.h"
#include "vgpu/observer.h"

namespace oomless::vgpu {
namespace {

bool has_only_small_factors(long long length) {
  for (const int factor : {2, 3, 5, 7}) {
    while (length > 1 && length % factor == 0) length /= factor;
  }
  return length == 1;
}

std::size_t complex_size(int type) {
  enum { kReal64 = 1, kReal16 = 2, kComplex64 = 5, kComplex16 = 6 };
  return type == kReal64 || type == kComplex64 ? 16 : type == kReal16 || type == kComplex16 ? 4 : 8;
}

}  // namespace

VGPU_API int cufftCreate(int* plan) {
  static std::atomic<int> next{0};
  return answer(plan, ++next);
}

// cuFFT documents the work area as one complex copy of the data for sizes with small factors, and eight at worst.
VGPU_API int cufftXtMakePlanMany(int /*plan*/, int rank, const long long* lengths, long long*, long long, long long,
                                 int, long long*, long long, long long, int, long long batch, std::size_t* work_bytes,
                                 int execution_type) {
  observer::estimated("cuFFT");
  std::size_t bytes = batch * complex_size(execution_type);
  bool smooth = true;
  for (int axis = 0; axis < rank; ++axis) {
    bytes *= lengths[axis];
    smooth = smooth && has_only_small_factors(lengths[axis]);
  }
  return answer(work_bytes, smooth ? bytes : 8 * bytes);
}

}  // namespace oomless::vgpu
