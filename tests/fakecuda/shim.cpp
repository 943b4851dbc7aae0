// Registers what torch's C++ needs of a device before Python can supply its kernels: the current
// device and stream of each thread, and two allocators. Both allocate host memory.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr DeviceIndex kDevices = 8;
constexpr size_t kAlignment = 64;

thread_local DeviceIndex this_device = 0;
thread_local c10::StreamId this_stream = 0;
std::atomic<int64_t> bytes_now[kDevices], bytes_most[kDevices];

void* aligned(size_t bytes) {
  return std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
}

// Autograd restores a forward pass's stream through this guard, whose events are no-ops.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {c10::kCUDA, this_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    this_device = device.has_index() ? device.index() : this_device;
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, device.has_index() ? device : getDevice(), this_stream);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    this_stream = stream.id();
    return before;
  }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

// The header of an allocation, stored just before its bytes.
struct alignas(kAlignment) Label {
  c10::StreamId stream;
  int64_t bytes;
  DeviceIndex device;
};

struct DeviceMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto* label = new (aligned(sizeof(Label) + bytes)) Label{this_stream, int64_t(bytes), this_device};
    std::memset(label + 1, 0x7f, bytes);  // Exposes code that expects zeros.
    int64_t now = bytes_now[this_device] += bytes;
    bytes_most[this_device] = std::max(now, bytes_most[this_device].load());
    return {label + 1, label, &release, Device(c10::kCUDA, this_device)};
  }
  static void release(void* memory) {
    auto* label = static_cast<Label*>(memory);
    bytes_now[label->device] -= label->bytes;
    std::free(memory);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} device_memory;

struct PinnedMemory final : c10::Allocator {
  static inline std::mutex mutex;
  static inline auto& blocks = *new std::set<const void*>;  // Tensors may outlive statics.

  c10::DataPtr allocate(size_t bytes) override {
    void* memory = aligned(bytes);
    std::lock_guard lock(mutex);
    blocks.insert(memory);
    return {memory, memory, &release, Device(c10::kCPU)};
  }
  static void release(void* memory) {
    std::lock_guard lock(mutex);
    blocks.erase(memory);
    std::free(memory);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} pinned_memory;

template <typename T>
using Maybe = std::optional<T>;
constexpr c10::DispatchKeySet kOnDevice(c10::DispatchKey::CUDA);

at::Tensor empty(c10::IntArrayRef shape, Maybe<c10::ScalarType> dtype, Maybe<c10::Layout>,
                 Maybe<Device> device, Maybe<bool>, Maybe<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard there(device);
  return at::detail::empty_generic(shape, &device_memory, kOnDevice, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides, Maybe<c10::ScalarType> dtype,
                         Maybe<c10::Layout>, Maybe<Device> device, Maybe<bool>) {
  c10::OptionalDeviceGuard there(device);
  return at::detail::empty_strided_generic(shape, strides, &device_memory, kOnDevice, c10::dtype_or_default(dtype));
}

// Returns a CPU tensor over the same bytes, without keeping them alive.
at::Tensor seen_from_host(const at::Tensor& tensor) {
  const c10::Storage& theirs = tensor.storage();
  c10::Storage ours({}, theirs.nbytes(), {theirs.mutable_data(), Device(c10::kCPU)}, c10::GetCPUAllocator(), true);
  auto twin = at::detail::make_tensor<c10::TensorImpl>(
      std::move(ours), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return twin;
}

}  // namespace

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return this_device; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* memory) const override {
    std::lock_guard lock(PinnedMemory::mutex);
    return PinnedMemory::blocks.contains(memory);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard)
REGISTER_ALLOCATOR(c10::kCUDA, &device_memory)

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
}

TORCH_LIBRARY(fakecuda, library) {
  library.def("seen_from_host(Tensor tensor) -> Tensor");
  library.impl("seen_from_host", c10::DispatchKey::CUDA, seen_from_host);
  library.impl("seen_from_host", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

extern "C" {
int get_device() { return this_device; }
void set_device(int index) { this_device = index; }
int get_stream() { return this_stream; }
void set_stream(int number) { this_stream = number; }
int stream_of(const Label* data) { return data[-1].stream; }
void resize(c10::StorageImpl* storage, size_t bytes) {
  c10::DeviceGuard there(storage->device());
  c10::DataPtr fresh = device_memory.allocate(bytes);
  std::memcpy(fresh.get(), storage->data(), std::min(bytes, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(bytes);
}
int64_t allocated(int index) { return bytes_now[index]; }
int64_t most_allocated(int index) { return bytes_most[index]; }
void forget_most(int index) { bytes_most[index] = bytes_now[index].load(); }
}
