#include <gdrpc/butil/error.h>
#include <gdrpc/gpu/copy_kernel.h>
#include <gdrpc/gpu/cuda_device.h>

namespace gdrpc {

class CudaDevice::Queue final : public StreamBackend {
 public:
  Queue(std::shared_ptr<CudaDevice> device, CUstream stream)
      : device_(std::move(device)), cu_(device_->driver()), stream_(stream) {}
  ~Queue() override {
    const CudaScope scope = device_->Enter();
    cu_.StreamSynchronize(stream_);
    cu_.StreamDestroy(stream_);
  }

  StreamHandle handle() const override { return stream_; }

  Status Copy(void* destination, const void* source, size_t size) override {
    const CudaScope scope = device_->Enter();
    return GDRPC_CUDA_CALL(cu_, MemcpyAsync, ToCuda(destination), ToCuda(source), size, stream_);
  }

  // cuMemcpyAsync would need VMM memory to be mapped on both devices.
  Status CopyBetween(void* destination, DeviceBackend& to, const void* source, DeviceBackend& from,
                     size_t size) override {
    const CudaScope scope = device_->Enter();
    return GDRPC_CUDA_CALL(cu_, MemcpyPeerAsync, ToCuda(destination),
                           static_cast<CudaDevice&>(to).context_, ToCuda(source),
                           static_cast<CudaDevice&>(from).context_, size, stream_);
  }

  Status CopyPieces(const PieceTable& table, const CopyGrid& grid) override {
    return LaunchCopy(device_->pieces_kernel_, table, grid);
  }
  Status CopyPages(const PagedCopy& copy, const CopyGrid& grid) override {
    return LaunchCopy(device_->pages_kernel_, copy, grid);
  }

  Status Fill(void* destination, uint8_t value, size_t size) override {
    const CudaScope scope = device_->Enter();
    return GDRPC_CUDA_CALL(cu_, MemsetD8Async, ToCuda(destination), value, size, stream_);
  }

  Status Delay(std::chrono::nanoseconds duration) override {
    uint64_t nanoseconds = duration.count();
    void* arguments[] = {&nanoseconds};
    return Launch(device_->delay_kernel_, 1, 1, arguments);
  }

  Status Synchronize() override {
    const CudaScope scope = device_->Enter();
    return GDRPC_CUDA_CALL(cu_, StreamSynchronize, stream_);
  }

  Result<bool> IsIdle() override {
    const CudaScope scope = device_->Enter();
    return cu_.CheckReady(cu_.StreamQuery(stream_), "cuStreamQuery");
  }

 private:
  template <typename Pieces>
  Status LaunchCopy(CUfunction kernel, Pieces pieces, CopyGrid grid) {
    void* arguments[] = {&pieces, &grid};
    return Launch(kernel, grid.blocks, kCopyBlockThreads, arguments);
  }

  Status Launch(CUfunction kernel, uint32_t blocks, uint32_t threads, void** arguments) {
    const CudaScope scope = device_->Enter();
    return GDRPC_CUDA_CALL(cu_, LaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, stream_,
                           arguments, nullptr);
  }

  const std::shared_ptr<CudaDevice> device_;
  const CudaDriver& cu_;
  CUstream stream_;
};

// Only events of the primary context are reused, since the application may destroy any other.
class CudaDevice::Event final : public StreamMark {
 public:
  Event(std::shared_ptr<CudaDevice> device, CUcontext context)
      : device_(std::move(device)), cu_(device_->driver()), context_(context) {}
  ~Event() override {
    if (event_ == nullptr) return;
    if (context_ == device_->context_) {
      const std::lock_guard lock(device_->events_mutex_);
      (pending_ ? device_->abandoned_events_ : device_->spare_events_).push_back(event_);
    } else {
      const CudaScope scope(cu_, context_);
      cu_.EventDestroy(event_);
    }
  }

  Status Record(CUstream stream) {
    const CudaScope scope(cu_, context_);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult asked = cu_.StreamIsCapturing(stream, &capture);
    if (asked == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE) {
      return Error(Code::kInvalidArgument,
                   "the stream is under CUDA graph capture, so its work is not running; make the "
                   "call after launching the graph");
    }
    GDRPC_RETURN_IF_ERROR(cu_.Check(asked, "cuStreamIsCapturing"));
    GDRPC_RETURN_IF_ERROR(GDRPC_CUDA_CALL(cu_, StreamGetId, stream, &stream_id_));
    // An event is work for the GPU, which may first have to leave another process. The legacy
    // stream needs one even so, to take in the streams that are ordered with it.
    if (stream != nullptr && stream != CU_STREAM_LEGACY &&
        cu_.StreamQuery(stream) == CUDA_SUCCESS) {
      return {};
    }
    if (const std::lock_guard lock(device_->events_mutex_);
        context_ == device_->context_ && !device_->spare_events_.empty()) {
      event_ = device_->spare_events_.back();
      device_->spare_events_.pop_back();
    }
    if (event_ == nullptr) {
      CUevent event = nullptr;
      GDRPC_RETURN_IF_ERROR(GDRPC_CUDA_CALL(cu_, EventCreate, &event, CU_EVENT_DISABLE_TIMING));
      event_ = event;
    }
    GDRPC_RETURN_IF_ERROR(GDRPC_CUDA_CALL(cu_, EventRecord, event_, stream));
    pending_ = true;
    return {};
  }

  Result<bool> Reached() override {
    if (event_ == nullptr) return true;
    const CudaScope scope(cu_, context_);
    const CUresult result = cu_.EventQuery(event_);
    pending_ = result == CUDA_ERROR_NOT_READY;
    return cu_.CheckReady(result, "cuEventQuery");
  }
  uint64_t stream_id() const override { return stream_id_; }

 private:
  const std::shared_ptr<CudaDevice> device_;
  const CudaDriver& cu_;
  CUcontext context_;
  CUevent event_ = nullptr;
  unsigned long long stream_id_ = 0;
  bool pending_ = false;
};

void CudaDevice::WaitForAbandonedMarks() {
  std::unique_lock lock(events_mutex_);
  const std::vector<CUevent> events = abandoned_events_;
  lock.unlock();
  const CudaScope scope = Enter();
  for (CUevent event : events) driver_->EventSynchronize(event);
}

Result<std::unique_ptr<StreamBackend>> CudaDevice::NewStream(Priority priority) {
  const CudaScope scope = Enter();
  int least = 0;
  int greatest = 0;
  GDRPC_RETURN_IF_ERROR(GDRPC_CUDA_CALL(*driver_, CtxGetStreamPriorityRange, &least, &greatest));
  CUstream stream = nullptr;
  GDRPC_RETURN_IF_ERROR(GDRPC_CUDA_CALL(*driver_, StreamCreateWithPriority, &stream,
                                        CU_STREAM_NON_BLOCKING,
                                        priority == Priority::kHigh ? greatest : 0));
  return std::make_unique<Queue>(Self(), stream);
}

Result<std::unique_ptr<StreamMark>> CudaDevice::Mark(StreamHandle handle) {
  auto* stream = static_cast<CUstream>(handle);
  CUcontext context = nullptr;
  // A default stream is that of the current context. If there is none, it is this device's.
  const CUresult found = driver_->StreamGetCtx(stream, &context);
  if (found != CUDA_ERROR_INVALID_CONTEXT) {
    GDRPC_RETURN_IF_ERROR(driver_->Check(found, "cuStreamGetCtx"));
  }
  auto event = std::make_unique<Event>(Self(), found == CUDA_SUCCESS ? context : context_);
  GDRPC_RETURN_IF_ERROR(event->Record(stream));
  return event;
}

}  // namespace gdrpc
