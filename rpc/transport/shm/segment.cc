#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cerrno>

#include <gdrpc/butil/error.h>
#include <gdrpc/butil/units.h>
#include <gdrpc/gpu/shared_memory.h>
#include <gdrpc/rpc/transport/shm/segment.h>

namespace gdrpc::shm {
namespace {

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

Status Failure(const char* call) {
  return Error(Code::kSystemError, "cannot set up shared memory: {}: {}", call, ErrnoText(errno));
}

}  // namespace

void Unmap::operator()(Halves* halves) const { munmap(halves, sizeof(Halves)); }

Result<UniqueFd> CreateSegmentFile() {
  // Passing the limit would raise SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < sizeof(Halves)) {
    return Error(Code::kSystemError,
                 "shared memory needs {}, above the file size limit; raise it with ulimit -f",
                 FormatSize(sizeof(Halves)));
  }
  UniqueFd file(memfd_create("gdrpc-rings", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.valid()) return Failure("memfd_create");
  if (ftruncate(file.get(), sizeof(Halves)) != 0) return Failure("ftruncate");
  if (fcntl(file.get(), F_ADD_SEALS, kSeals) != 0) return Failure("fcntl");
  return file;
}

Result<Segment> MapSegment(int file) {
  const int seals = fcntl(file, F_GET_SEALS);
  struct stat about {};
  if (seals < 0 || (seals & kSeals) != kSeals || fstat(file, &about) != 0 ||
      about.st_size != sizeof(Halves) || !CheckSharedFile(file, 0, sizeof(Halves)).ok()) {
    return Error(Code::kBadRequest, "the rings are not in a sealed memfd of {} bytes",
                 sizeof(Halves));
  }
  void* memory = mmap(nullptr, sizeof(Halves), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return Failure("mmap");
  return Segment(static_cast<Halves*>(memory));
}

}  // namespace gdrpc::shm
