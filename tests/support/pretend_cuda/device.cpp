// What torch's core asks of a CUDA build: a current device, allocators and generators. All memory is the host's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <map>
#include <mutex>

using namespace c10;

namespace {

constexpr int DEVICES = 2;
thread_local DeviceIndex current = 0;
bool (*wait_for)(int);  // a device; false if that raised
std::atomic<int64_t> allocated[DEVICES], peak[DEVICES];

Device gpu(int index) { return Device(kCUDA, index < 0 ? current : index); }

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device device) const override { return gpu(std::exchange(current, gpu(device.index()).index())); }
  Device getDevice() const override { return gpu(current); }
  void setDevice(Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { exchangeDevice(device); }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, gpu(device.index())); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return getStream(stream.device()); }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  // An event is the number of its device, plus 1.
  void record(void** event, const Stream& stream, const DeviceIndex, const EventFlag) const override {
    *event = (void*)intptr_t(stream.device_index() + 1);
  }
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void* event) const override { event ? synchronizeDevice(intptr_t(event) - 1) : void(); }
  void synchronizeStream(const Stream& stream) const override { synchronizeDevice(stream.device_index()); }
  void synchronizeDevice(DeviceIndex index) const override {
    TORCH_CHECK(wait_for(gpu(index).index()), "called a synchronizing CUDA operation where that is not permitted");
  }
  bool queryEvent(void*) const override { return true; }
};

// Host memory that counts as a device's for as long as it lives.
struct Block {
  DataPtr memory;
  int64_t size;
  int device;
  ~Block() { allocated[device] -= size; }
};

DataPtr on_device(DataPtr memory, int64_t size, int device) {
  peak[device] = std::max<int64_t>(peak[device], allocated[device] += size);
  void* data = memory.get();
  return {data, new Block{std::move(memory), size, device}, [](void* block) { delete (Block*)block; }, gpu(device)};
}

struct HostMemory : Allocator {
  void copy_data(void* target, const void* source, size_t size) const override { default_copy_data(target, source, size); }
};

struct DeviceMemory : HostMemory {
  DataPtr allocate(size_t size) override { return on_device(GetCPUAllocator()->allocate(size), size, current); }
};

struct PinnedMemory : HostMemory {
  static inline std::mutex mutex;
  static inline auto& sizes = *new std::map<const void*, size_t>;  // by address; tensors may outlive statics

  DataPtr allocate(size_t size) override {
    void* data = std::aligned_alloc(64, size / 64 * 64 + 64);
    std::lock_guard lock(mutex);
    sizes[data] = size;
    return {data, data, release, Device(kCPU)};
  }
  static void release(void* data) {
    std::lock_guard lock(mutex);
    sizes.erase(data);
    std::free(data);
  }
  static bool holds(const void* data) {
    std::lock_guard lock(mutex);
    auto block = sizes.upper_bound(data);
    return block != sizes.begin() && (--block, data <= (const char*)block->first + block->second);
  }
};

struct DeviceGenerator : at::CPUGeneratorImpl {};

auto* const device_memory = new DeviceMemory;
auto* const pinned_memory = new PinnedMemory;

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  int getNumGPUs() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return current; }
  DeviceIndex current_device() const override { return current; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return device_memory; }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::make_generator<DeviceGenerator>(); }
};

}  // namespace

extern "C" {

void install(bool (*wait)(int)) {
  wait_for = wait;
  impl::device_guard_impl_registry[size_t(kCUDA)].store(new Guard);
  SetAllocator(kCUDA, device_memory, 255);
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;  // torch has already made its own
}

int current_device() { return current; }
int exchange_device(int index) { return std::exchange(current, gpu(index).index()); }
int64_t allocated_bytes(int index) { return allocated[index]; }
int64_t peak_bytes(int index) { return peak[index]; }
void reset_peak(int index) { peak[index] = allocated[index].load(); }
bool is_device_generator(GeneratorImpl* generator) { return dynamic_cast<DeviceGenerator*>(generator); }

// Turns a new host tensor into a device's.
void adopt(TensorImpl* tensor, int index) {
  Storage storage = tensor->storage();
  if (storage.device_type() == kCPU) {
    storage.set_data_ptr_noswap(on_device(storage.set_data_ptr(DataPtr()), storage.nbytes(), index));
    storage.unsafeGetStorageImpl()->set_allocator(device_memory);
  }
  tensor->set_storage_keep_dtype(storage);
  tensor->_change_backend_component_keys(gpu(index));
}

// Points an empty host tensor at a device tensor's elements. It does not keep them alive.
void point_at(TensorImpl* host, TensorImpl* tensor) {
  const Storage& storage = tensor->storage();
  DataPtr data(const_cast<void*>(storage.data()), Device(kCPU));
  host->set_storage_keep_dtype(Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(data)));
  host->set_sizes_and_strides(tensor->sizes(), tensor->strides(), tensor->storage_offset());
  host->_set_conj(tensor->is_conj());
  host->_set_neg(tensor->is_neg());
}
}
