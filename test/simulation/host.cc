#include <algorithm>
#include <cstring>

#include <gdrpc/test/simulation/host.h>

namespace gdrpc::simulation {
namespace {

// Only such a call may fail for a full pool.
bool IsImpatient(const RuntimeOptions& options) { return options.pool_wait < options.grace; }

size_t RandomLandingBudget(Random& random, const RuntimeOptions& options, size_t scale) {
  // A message above the in-frame limit keeps its pool memory while its attachment waits for more.
  // In a tight pool only pool_wait ends that.
  const bool must_be_ample = 2 * scale > kMaxMessageInFrame && !IsImpatient(options);
  return (scale + 2 * IOBuf::kAlignment) * (must_be_ample ? 100 : random.Pick({1, 2, 100, 100}));
}

}  // namespace

FakeGpu::FakeGpu(World& world, Memory& memory, Process& process)
    : world_(world),
      memory_(memory),
      process_(process),
      remote_writes_(world.random.Pick({RemoteWrites::kVisible, RemoteWrites::kNeedFlush,
                                        RemoteWrites::kNeedFlush, RemoteWrites::kNeedFlush,
                                        RemoteWrites::kNeverCertain})) {}

void FakeGpu::WriteFromNic(std::byte* address, Bytes bytes) {
  world_.Check(remote_writes_ != RemoteWrites::kNeverCertain,
               "the NIC wrote to a GPU that cannot flush");
  std::byte* backing = memory_.Access("the NIC's write", address, bytes.size());
  if (remote_writes_ == RemoteWrites::kVisible) {
    std::memcpy(backing, bytes.data(), bytes.size());
    return;
  }
  ++world_.count.hidden_writes;
  hidden_.push_back({address, {bytes.begin(), bytes.end()}});
}

void FakeGpu::Reveal(size_t end) {
  for (; revealed_ < end; ++revealed_) {
    const HiddenWrite& write = hidden_[revealed_];
    std::memcpy(memory_.Access("an unflushed write", write.address, write.bytes.size()),
                write.bytes.data(), write.bytes.size());
  }
}

void FakeGpu::Submit(std::function<void()> work) {
  if (world_.random.OneIn(16)) return work();
  world_.OnThread(process_, world_.After(Step::kGpu), std::move(work));
}

void FakeGpu::Copy(IOBuf destination, IOBuf source, Done done) {
  Submit([this, to = std::move(destination), from = std::move(source),
          done = std::move(done)]() mutable {
    const bool fails = world_.Mishap();
    world_.Trace("the GPU copies {} bytes", from.size());
    SegmentCursor targets(to);
    for (SegmentCursor sources(from); !fails && !sources.done();) {
      const Segment target = targets.Next(sources.PeekSize());
      std::memcpy(memory_.Access("a copy's write", target.data, target.size),
                  memory_.Access("a copy's read", sources.Next(target.size).data, target.size),
                  target.size);
    }
    to.clear();
    from.clear();
    done(fails ? world_.Inject(Code::kDeviceFailed, "the copy failed") : Status());
  });
}

void FakeGpu::FlushRemoteWrites(Done done) {
  ++world_.count.flushes;
  Submit([this, end = hidden_.size(), done = std::move(done)] {
    world_.Trace("the GPU flushes");
    // Even if it fails: no protocol can take back writes that a broken GPU still holds.
    Reveal(end);
    done(world_.Mishap() ? world_.Inject(Code::kDeviceFailed, "the flush failed") : Status());
  });
}

bool FakeThreads::PostTask(Task* task) {
  if (world_.Mishap()) {
    world_.Excuse(std::string(refusal_));
    return false;
  }
  world_.OnThread(process_, world_.After(step_), [task] { task->Run(); });
  return true;
}

Host::Host(World& world, Memory& memory, Process& process, std::string_view name,
           const RuntimeOptions& options, size_t scale)
    : world(world),
      memory(memory),
      process(process),
      name(name),
      gpus{{{world, memory, process}, {world, memory, process}}},
      workers(world, process, Step::kUser, "no thread to run the handler on"),
      options_(options),
      chores_(world, process, Step::kChore, "no thread can be started"),
      default_landing_(world.random.Pick({Location::Host(), Location::Device(0)})),
      landing_budget_(RandomLandingBudget(world.random, options, scale)) {}

Host::Pool& Host::PoolFor(const MemoryRequest& request) {
  const Location location = request.location;
  const bool staging = request.purpose == MemoryRequest::Purpose::kSendStaging ||
                       request.purpose == MemoryRequest::Purpose::kReceiveStaging;
  return pools_
      .try_emplace({request.purpose, location.kind, location.device}, location, SpaceOf(location),
                   staging)
      .first->second;
}

Region& Host::UserPool(Location location) {
  return PoolFor({MemoryRequest::Purpose::kReplyLanding, location}).region;
}

bool Host::IsStaging(const Region* region) const {
  return std::any_of(pools_.begin(), pools_.end(), [region](const auto& entry) {
    return entry.second.staging && &entry.second.region == region;
  });
}

void Host::Squeeze() {
  world.Trace("{}: the pools are taken", name);
  squeezed_until_ = world.now() + world.random.UpTo(5 * kLongestStep);
}

IOBuf Host::Take(Pool& pool, size_t size) {
  if (pool.used + size > pool.grown || world.now() < squeezed_until_) return {};
  pool.used += size;
  Allocation& allocation = memory.Allocate(pool.staging ? "staging memory" : "landing memory",
                                           process, size, pool.region.location().on_device());
  return memory.WrapPooled(allocation, pool.region, [&pool, size] { pool.used -= size; });
}

IOBuf Host::TryAllocate(const MemoryRequest& request) {
  return Take(PoolFor(request), request.size);
}

Result<IOBuf> Host::Allocate(const MemoryRequest& request) {
  world.Check(!Scheduler::AnyIsCurrent(), "an event loop waited for a pool to grow");
  Pool& pool = PoolFor(request);
  const size_t budget = pool.staging ? options_.staging_budget : landing_budget_;
  if (request.size > budget) return world.Inject(Code::kTooLarge, "it can never fit the pool");
  if (world.Mishap()) return world.Inject(Code::kDeviceFailed, "the pool cannot grow");
  pool.grown = std::min(budget, 2 * (pool.grown + request.size));
  if (IOBuf taken = Take(pool, request.size); !taken.empty()) return taken;

  ++(pool.staging ? world.count.full_staging_pools : world.count.full_landing_pools);
  world.Trace("{}: no room for {} bytes of {}", name, request.size,
              pool.staging ? "staging" : "landing");
  if (pool.staging || !IsImpatient(options_)) return Status(Code::kOutOfMemory, "the pool is full");
  return world.Inject(Code::kOutOfMemory, "the pool is full");
}

Status Host::AfterStream(StreamHandle stream, std::function<void(Status)> done) {
  const Kernel& kernel = *static_cast<Kernel*>(stream);
  if (world.Mishap()) {
    kernel();
    return world.Inject(Code::kDeviceFailed, "no event can be recorded");
  }
  ++world.count.fences;
  world.OnThread(process, world.now() + world.SomeTime(), [this, &kernel, done = std::move(done)] {
    world.Trace("{}: a stream reaches its fence", name);
    kernel();
    done(world.Mishap() ? world.Inject(Code::kDeviceFailed, "the stream failed") : Status());
  });
  return {};
}

void Host::CountFallback(Fallback fallback, std::string_view /*detail*/) {
  world.Check(fallback != Fallback::kNone, "bytes were staged for no reason");
  world.Trace("{}: stages, since {}", name, Describe(fallback).reason);
}

}  // namespace gdrpc::simulation
