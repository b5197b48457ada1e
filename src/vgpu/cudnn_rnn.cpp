// cuDNN's recurrent networks. PyTorch lays its weights out where cuDNN says, so tensor descriptors must keep shapes.
#include <algorithm>
#include <vector>

#include "vgpu/api.h"
#include "vgpu/cudnn.h"
#include "vgpu/observer.h"

namespace oomless::vgpu {
namespace {

struct Shape {
  int type = 0;
  std::vector<int> sizes;

  [[nodiscard]] std::size_t elements() const {
    std::size_t count = 1;
    for (const int size : sizes) count *= size;
    return count;
  }
};

struct Network {
  int gates = 1, directions = 1, layers = 1, type = 0;
  int input = 0, hidden = 0, projection = 0;  // `projection` is 0 without one

  [[nodiscard]] int output() const { return projection ? projection : hidden; }
  [[nodiscard]] int matrices() const { return 2 * gates + (projection ? 1 : 0); }

  [[nodiscard]] Shape matrix(int layer, int index) const {
    if (index == 2 * gates) return {type, {1, projection, hidden}};
    const int below = layer < directions ? input : output() * directions;
    return {type, {1, hidden, index < gates ? below : output()}};
  }

  // All matrices come first, then all biases.
  [[nodiscard]] std::size_t matrix_offset(int layer, int index) const {
    std::size_t elements = 0;
    for (int earlier = 0; earlier < layer * matrices() + index; ++earlier) {
      elements += matrix(earlier / matrices(), earlier % matrices()).elements();
    }
    return elements * cudnn_item_size(type);
  }
  [[nodiscard]] std::size_t bias_offset(int layer, int index) const {
    return matrix_offset(layers * directions, 0) + cudnn_item_size(type) * hidden * (layer * 2 * gates + index);
  }
  [[nodiscard]] std::size_t weight_bytes() const { return bias_offset(layers * directions, 0); }

  // One layer's gates at a time while running; for backward, every layer's gates, cell and output.
  [[nodiscard]] std::size_t workspace_bytes(std::size_t tokens) const {
    observer::estimated("cuDNN's recurrent networks");
    return tokens * directions * hidden * (gates + 2) * cudnn_item_size(type);
  }
  [[nodiscard]] std::size_t reserve_bytes(std::size_t tokens) const { return layers * workspace_bytes(tokens); }
};

int gates_of(int mode) {
  enum { kLstm = 2, kGru = 3 };
  return mode == kLstm ? 4 : mode == kGru ? 3 : 1;
}

template <class T>
int create(T** object) {
  return answer(object, new T);
}

template <class T>
int destroy(T* object) {
  delete object;
  return kSuccess;
}

int read_shape(const Shape* shape, int room, int* type, int* rank, int* sizes) {
  std::copy_n(shape->sizes.begin(), std::min<std::size_t>(room, shape->sizes.size()), sizes);
  answer(type, shape->type);
  return answer(rank, shape->sizes.size());
}

// The API before cuDNN 8.9 describes a sequence by one tensor a time step, and the input width only there.
std::size_t tokens_in(Shape* const* steps, int length) {
  std::size_t tokens = 0;
  for (int step = 0; step < length; ++step) tokens += steps[step]->sizes[0];
  return tokens;
}

const Network& with_input(Network* network, const Shape* input) {
  network->input = input->sizes[1];
  return *network;
}

int locate_matrix(const Network& network, int layer, int index, char* weights, Shape* shape, void** address) {
  if (shape) *shape = network.matrix(layer, index);
  return answer(address, weights + network.matrix_offset(layer, index));
}

int locate_bias(const Network& network, int layer, int index, char* weights, Shape* shape, void** address) {
  if (shape) *shape = {network.type, {1, network.hidden, 1}};
  return answer(address, index < 2 * network.gates ? weights + network.bias_offset(layer, index) : nullptr);
}

}  // namespace

VGPU_API int cudnnCreateTensorDescriptor(Shape** shape) { return create(shape); }
VGPU_API int cudnnCreateFilterDescriptor(Shape** shape) { return create(shape); }
VGPU_API int cudnnCreateRNNDataDescriptor(Shape** shape) { return create(shape); }
VGPU_API int cudnnCreateRNNDescriptor(Network** network) { return create(network); }
VGPU_API int cudnnDestroyTensorDescriptor(Shape* shape) { return destroy(shape); }
VGPU_API int cudnnDestroyFilterDescriptor(Shape* shape) { return destroy(shape); }
VGPU_API int cudnnDestroyRNNDataDescriptor(Shape* shape) { return destroy(shape); }
VGPU_API int cudnnDestroyRNNDescriptor(Network* network) { return destroy(network); }

VGPU_API int cudnnSetTensorNdDescriptor(Shape* shape, int type, int rank, const int* sizes) {
  return answer(shape, Shape{type, {sizes, sizes + rank}});
}
VGPU_API int cudnnSetFilterNdDescriptor(Shape* shape, int type, int /*format*/, int rank, const int* sizes) {
  return cudnnSetTensorNdDescriptor(shape, type, rank, sizes);
}
VGPU_API int cudnnSetRNNDataDescriptor(Shape* shape, int type, int /*layout*/, int length, int batch) {
  return answer(shape, Shape{type, {length, batch}});
}
VGPU_API int cudnnGetTensorNdDescriptor(Shape* shape, int room, int* type, int* rank, int* sizes, int* strides) {
  int stride = 1;
  for (int axis = std::min(room, static_cast<int>(shape->sizes.size())) - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= shape->sizes[axis];
  }
  return read_shape(shape, room, type, rank, sizes);
}
VGPU_API int cudnnGetFilterNdDescriptor(Shape* shape, int room, int* type, int* format, int* rank, int* sizes) {
  answer(format, 0);
  return read_shape(shape, room, type, rank, sizes);
}

VGPU_API int cudnnSetRNNDescriptor_v8(Network* network, int /*algorithm*/, int mode, int /*bias*/, int bidirectional,
                                      int /*input_mode*/, int type, int /*precision*/, int /*math*/, int input,
                                      int hidden, int projection, int layers) {
  *network = {
      gates_of(mode), bidirectional ? 2 : 1, layers, type, input, hidden, projection == hidden ? 0 : projection};
  return kSuccess;
}
VGPU_API int cudnnGetRNNWeightSpaceSize(Handle /*handle*/, Network* network, std::size_t* bytes) {
  return answer(bytes, network->weight_bytes());
}
VGPU_API int cudnnGetRNNWeightParams(Handle /*handle*/, Network* network, int layer, std::size_t /*bytes*/,
                                     char* weights, int index, Shape* matrix, void** matrix_address, Shape* bias,
                                     void** bias_address) {
  locate_matrix(*network, layer, index, weights, matrix, matrix_address);
  return locate_bias(*network, layer, index, weights, bias, bias_address);
}
VGPU_API int cudnnGetRNNTempSpaceSizes(Handle /*handle*/, Network* network, int training, Shape* input,
                                       std::size_t* workspace, std::size_t* reserve) {
  answer(workspace, network->workspace_bytes(input->elements()));
  return answer(reserve, training ? network->reserve_bytes(input->elements()) : 0);
}

VGPU_API int cudnnSetRNNDescriptor_v6(Handle /*handle*/, Network* network, int hidden, int layers, Handle /*dropout*/,
                                      int /*input_mode*/, int bidirectional, int mode, int /*algorithm*/, int type) {
  return answer(network, Network{gates_of(mode), bidirectional ? 2 : 1, layers, type, 0, hidden, 0});
}
VGPU_API int cudnnSetRNNProjectionLayers(Handle /*handle*/, Network* network, int projection) {
  return answer(&network->projection, projection);
}
VGPU_API int cudnnGetRNNParamsSize(Handle /*handle*/, Network* network, Shape* input, std::size_t* bytes, int type) {
  network->type = type;
  return answer(bytes, with_input(network, input).weight_bytes());
}
VGPU_API int cudnnGetRNNLinLayerMatrixParams(Handle /*handle*/, Network* network, int layer, Shape* input, Shape* all,
                                             char* weights, int index, Shape* shape, void** address) {
  network->type = all->type;
  return locate_matrix(with_input(network, input), layer, index, weights, shape, address);
}
VGPU_API int cudnnGetRNNLinLayerBiasParams(Handle /*handle*/, Network* network, int layer, Shape* input, Shape* all,
                                           char* weights, int index, Shape* shape, void** address) {
  network->type = all->type;
  return locate_bias(with_input(network, input), layer, index, weights, shape, address);
}
VGPU_API int cudnnGetRNNWorkspaceSize(Handle /*handle*/, Network* network, int length, Shape* const* steps,
                                      std::size_t* bytes) {
  return answer(bytes, network->workspace_bytes(tokens_in(steps, length)));
}
VGPU_API int cudnnGetRNNTrainingReserveSize(Handle /*handle*/, Network* network, int length, Shape* const* steps,
                                            std::size_t* bytes) {
  return answer(bytes, network->reserve_bytes(tokens_in(steps, length)));
}

}  // namespace oomless::vgpu
