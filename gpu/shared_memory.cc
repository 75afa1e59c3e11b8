#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <cerrno>

#include <gdrpc/butil/error.h>
#include <gdrpc/butil/units.h>
#include <gdrpc/gpu/host_memory.h>
#include <gdrpc/gpu/shared_memory.h>

namespace gdrpc {

Status CheckSharedFile(int fd, size_t offset, size_t size) {
  // The seals come first, as a size read before them proves nothing. A file of huge pages takes
  // seals too, but faults when the system has no such page left.
  const int seals = fcntl(fd, F_GET_SEALS);
  struct statfs system {};
  struct stat file {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstatfs(fd, &system) != 0 ||
      system.f_type == HUGETLBFS_MAGIC || fstat(fd, &file) != 0) {
    return Error(Code::kInvalidArgument,
                 "the shared file is not a plain memfd that is sealed against shrinking");
  }
  const auto length = static_cast<size_t>(file.st_size);
  if (size == 0 || offset > length || size > length - offset) {
    return Error(Code::kInvalidArgument,
                 "cannot map {} bytes at offset {} of a shared file that has {} bytes", size,
                 offset, length);
  }
  return {};
}

Result<std::shared_ptr<std::byte>> MapSharedFile(int fd, size_t offset, size_t size) {
  GDRPC_RETURN_IF_ERROR(CheckSharedFile(fd, offset, size));
  const size_t skip = offset % HostPageSize();
  const size_t length = skip + size;
  void* start = mmap(nullptr, length, PROT_READ, MAP_SHARED, fd, offset - skip);
  if (start == MAP_FAILED) {
    return Error(errno == ENOMEM ? Code::kOutOfMemory : Code::kSystemError,
                 "cannot map {} of another process's memory: {}", FormatSize(size),
                 ErrnoText(errno));
  }
  madvise(start, length, MADV_DONTFORK);
  madvise(start, length, MADV_DONTDUMP);
  // In a forked child, something else may be at the address.
  const auto unmap = [start, length, mapper = getpid()](std::byte*) {
    if (getpid() == mapper) munmap(start, length);
  };
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(start) + skip, unmap);
}

}  // namespace gdrpc
