#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <span>

#include <gdrpc/butil/location.h>
#include <gdrpc/butil/unique_fd.h>

namespace gdrpc {

class MemorySpace;

// A place in a memfd that is sealed against shrinking.
struct FileRange {
  std::shared_ptr<const UniqueFd> file;
  size_t offset = 0;
};

// A range of memory that stays valid long enough to be worth registering with NICs: a pool's
// allocation, or one of the user's. Internal and thread-safe.
class Region {
 public:
  // What one owner, such as a NIC, keeps about the region. It must keep its owner alive, so that
  // the owner's address is never reused while the note exists.
  class Note {
   public:
    virtual ~Note() = default;

   private:
    friend class Region;
    const void* owner_ = nullptr;
    Note* next_ = nullptr;
  };

  // `backing` owns the memory and keeps `space` alive. It is dropped after the notes.
  Region(std::span<std::byte> range, Location location, MemorySpace* space,
         std::shared_ptr<const void> backing, bool writable = true, FileRange file = {})
      : range_(range),
        location_(location),
        space_(space),
        writable_(writable),
        file_(std::move(file)),
        backing_(std::move(backing)) {}
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  std::span<std::byte> range() const { return range_; }
  Location location() const { return location_; }
  MemorySpace* space() const { return space_; }  // Null for plain host memory.
  bool writable() const { return writable_; }
  // Where another process finds a region of a host or pinned pool. For any other, `file` is null.
  const FileRange& file() const { return file_; }

  // Takes no lock. The note lives as long as the region.
  const Note* FindNote(const void* owner) const {
    const Note* note = notes_.load(std::memory_order_acquire);
    while (note != nullptr && note->owner_ != owner) note = note->next_;
    return note;
  }

  // Returns the owner's note, calling `make` for a unique_ptr to it if there is none yet.
  template <typename Make>
  const Note* FindOrAddNote(const void* owner, Make make) {
    const std::lock_guard lock(adding_);
    if (const Note* note = FindNote(owner)) return note;
    Note* note = make().release();
    note->owner_ = owner;
    note->next_ = notes_.load(std::memory_order_relaxed);
    notes_.store(note, std::memory_order_release);
    return note;
  }

 private:
  std::span<std::byte> range_;
  Location location_;
  MemorySpace* space_;
  bool writable_;
  FileRange file_;
  std::shared_ptr<const void> backing_;
  std::mutex adding_;
  std::atomic<Note*> notes_{nullptr};
};

}  // namespace gdrpc
