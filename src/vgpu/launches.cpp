// Kernel launches. They compute nothing, but are refused where a card refuses them.
#include <cstdint>
#include <vector>

#include "vgpu/api.h"
#include "vgpu/kernel_images.h"
#include "vgpu/observer.h"
#include "vgpu/stream_observer.h"

namespace oomless::vgpu {
namespace {

struct Dimensions {
  unsigned x, y, z;
};

// How the runtime's and the driver's launch configurations both start.
struct LaunchShape {
  Dimensions grid, block;
};

// The same on every card since compute capability 3.0. A card refuses an empty grid too, but here one can come from a
// count that no kernel has computed.
bool is_within_limits(const LaunchShape& shape) {
  constexpr unsigned kMostBlocksAcross = 65535, kMostThreads = 1024, kMostThreadsDeep = 64;
  const auto [grid, block] = shape;
  return grid.x <= INT32_MAX && grid.y <= kMostBlocksAcross && grid.z <= kMostBlocksAcross && block.x <= kMostThreads &&
         block.y <= kMostThreads && block.z <= kMostThreadsDeep && block.x * block.y * block.z <= kMostThreads;
}

int launch(Handle kernel, const LaunchShape& shape) {
  if (!is_within_limits(shape)) return remember(kInvalidConfiguration);
  observer::kernel_queued();
  if (observer::arithmetic_is_lost()) {
    const std::string name = name_of(kernel);
    // torch.cuda._sleep has no result.
    if (name.find("spin_kernel") == std::string::npos) observer::not_computed("the kernel " + name);
  }
  return kSuccess;
}

int launch_by_driver(const LaunchShape& shape) {
  if (!is_within_limits(shape)) return kInvalidValue;
  observer::kernel_queued();
  if (observer::arithmetic_is_lost()) observer::not_computed("a kernel that was compiled or loaded at run time");
  return kSuccess;
}

// `kernel<<<grid, block>>>(...)` pushes its shape, and the kernel's stub pops it. The arguments may launch others.
thread_local std::vector<LaunchShape> pushed;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
VGPU_API int __cudaGetKernel(Handle* kernel, Handle function) { return answer(kernel, function); }
VGPU_API int __cudaPushCallConfiguration(Dimensions grid, Dimensions block) {
  pushed.push_back({grid, block});
  return kSuccess;
}
VGPU_API int __cudaPopCallConfiguration(Dimensions* grid, Dimensions* block, std::size_t* shared, Handle* stream) {
  if (pushed.empty()) return remember(kInvalidConfiguration);
  *grid = pushed.back().grid;
  *block = pushed.back().block;
  pushed.pop_back();
  answer(shared, 0);
  return answer(stream, nullptr);
}
VGPU_API char __cudaInitModule() { return 1; }

VGPU_API int cudaLaunchKernel(Handle kernel, Dimensions grid, Dimensions block) {
  return launch(kernel, {grid, block});
}
VGPU_API int cudaLaunchKernelExC(const LaunchShape* shape, Handle kernel) { return launch(kernel, *shape); }
VGPU_API int cuLaunchKernel(Handle /*kernel*/, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                            unsigned block_y, unsigned block_z) {
  return launch_by_driver({{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}});
}
VGPU_API int cuLaunchKernelEx(const LaunchShape* shape) { return launch_by_driver(*shape); }

#define SAME_AS(original, name) VGPU_API decltype(original) name __attribute__((alias(#original)));  // NOLINT
SAME_AS(cudaLaunchKernel, __cudaLaunchKernel)
SAME_AS(cudaLaunchKernel, __cudaLaunchKernel_ptsz)
SAME_AS(cudaLaunchKernel, cudaLaunchKernel_ptsz)
SAME_AS(cudaLaunchKernel, cudaLaunchCooperativeKernel)
SAME_AS(cuLaunchKernel, cuLaunchCooperativeKernel)
// NOLINTEND(readability-identifier-naming)

}  // namespace oomless::vgpu
