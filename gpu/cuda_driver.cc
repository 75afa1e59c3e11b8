#include <dlfcn.h>

#include <iterator>

#include <gdrpc/butil/error.h>
#include <gdrpc/gpu/cuda_driver.h>

namespace gdrpc {

Result<std::shared_ptr<const CudaDriver>> CudaDriver::Load(const std::string& library,
                                                           bool only_if_loaded) {
  void* handle =
      dlopen(library.c_str(), RTLD_LAZY | RTLD_NODELETE | (only_if_loaded ? RTLD_NOLOAD : 0));
  if (handle == nullptr) {
    const char* reason = dlerror();
    if (only_if_loaded) return nullptr;
    return Error(Code::kUnsupported,
                 "there is no CUDA driver ({}); install NVIDIA's, or use the emulated device",
                 reason != nullptr ? reason : library.c_str());
  }
  auto driver = std::make_shared<CudaDriver>();
  driver->get_proc_address_ =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(handle, "cuGetProcAddress_v2"));
  if (driver->get_proc_address_ == nullptr) {
    return Error(Code::kUnsupported,
                 "{} is not a driver for CUDA 12 or later; upgrade it, or set the GPU backend to "
                 "none",
                 library);
  }
  if (void* init = nullptr;
      driver->get_proc_address_("cuInit", &init, 2000, 0, nullptr) == CUDA_ERROR_STUB_LIBRARY) {
    if (only_if_loaded) return nullptr;
    return Error(Code::kUnsupported, "there is no CUDA driver: {} is the toolkit's stub", library);
  }

  const char* missing = nullptr;
  const auto find = [&]<typename F>(F& function, const char* name, int version) {
    function = reinterpret_cast<F>(driver->Find(name, version));
    if (function == nullptr) missing = name;
  };
#define GDRPC_FIND(name, version) find(driver->name, "cu" #name, version);
  GDRPC_CUDA_FUNCTIONS(GDRPC_FIND)
#undef GDRPC_FIND
  if (missing != nullptr) {
    return Error(Code::kUnsupported, "the CUDA driver {} lacks {}; upgrade it", library, missing);
  }
  return driver;
}

void* CudaDriver::Find(const char* name, int version) const {
  void* function = nullptr;
  const CUresult result =
      get_proc_address_(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  return result == CUDA_SUCCESS ? function : nullptr;
}

Status CudaDriver::Failure(CUresult result, std::string_view call) const {
  const char* name = nullptr;
  const char* text = nullptr;
  GetErrorName(result, &name);
  GetErrorString(result, &text);
  const Code code = result == CUDA_ERROR_OUT_OF_MEMORY ? Code::kOutOfMemory
                    : result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_NO_DEVICE
                        ? Code::kUnsupported
                        : Code::kDeviceFailed;
  return Error(code, "{}: {} ({}, {})", call, text != nullptr ? text : "unknown error",
               name != nullptr ? name : "CUresult", static_cast<int>(result));
}

Result<bool> CudaDriver::CheckReady(CUresult result, std::string_view call) const {
  if (result == CUDA_SUCCESS || result == CUDA_ERROR_NOT_READY) return result == CUDA_SUCCESS;
  return Failure(result, call);
}

Result<CudaDriver::Pointer> CudaDriver::Describe(const void* address) const {
  Pointer pointer;
  CUpointer_attribute attributes[] = {
      CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
      CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE};
  void* values[] = {&pointer.memory_type, &pointer.managed, &pointer.ordinal,
                    &pointer.start,       &pointer.size,    &pointer.pool};
  // An address that CUDA does not know has no range or pool to ask about.
  constexpr unsigned kBasic = 3;
  CUresult result = PointerGetAttributes(kBasic, attributes, values, ToCuda(address));
  if (result == CUDA_SUCCESS && (pointer.memory_type != 0 || pointer.managed != 0)) {
    result = PointerGetAttributes(std::size(attributes) - kBasic, attributes + kBasic,
                                  values + kBasic, ToCuda(address));
  }
  // A process in which CUDA has not started, or could not, has no device memory.
  if (result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_NO_DEVICE ||
      result == CUDA_ERROR_SYSTEM_DRIVER_MISMATCH) {
    return Pointer{};
  }
  GDRPC_RETURN_IF_ERROR(Check(result, "cuPointerGetAttributes"));
  return pointer;
}

}  // namespace gdrpc
