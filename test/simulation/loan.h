#pragma once

#include <string_view>
#include <vector>

#include <gdrpc/test/simulation/host.h>

namespace gdrpc::simulation {

// Memory that the user gives the library as one source or destination: a random mix of heap, pool,
// registered and unregistered parts and page lists, on the host and on both GPUs.
class Loan {
 public:
  Loan(Host& host, std::string_view role) : host_(host), role_(role) {}

  // At most one of these, once. With `on_stream` the memory is not ready until RunKernel.
  IOBuf Source(Bytes content, bool on_stream, bool host_only = false);
  IOBuf Destination(size_t size, bool on_stream);

  // Before either: makes every part one that a NIC may be able to reach.
  void UseOnlyRegistered() { only_registered_ = true; }

  // The user's own work: it fills a source, or reads a destination's old bytes.
  void RunKernel();

  // The sizes of the parts as the user made them.
  const std::vector<size_t>& parts() const { return parts_; }
  bool touched() const;
  // Checks that every on_release has run, and overwrites the heap parts, which have none.
  void Reclaim(std::string_view when);

 private:
  enum class Kind { kCopied, kHeap, kPool, kUnregistered, kRegistered, kPages };
  struct Part {
    Allocation* allocation;
    Segments segments;
    size_t offset;
  };

  IOBuf Make(size_t size, bool on_stream, bool host_only);
  IOBuf MakePart(Kind kind, Location location, size_t offset, size_t size);
  IOBuf Borrow(Kind kind, Location location, size_t size, Allocation*& allocation);
  void Fill();

  Host& host_;
  const std::string_view role_;
  bool only_registered_ = false;
  bool source_ = false;
  Bytes content_;
  std::vector<size_t> parts_;
  std::vector<Part> tracked_;
  IOBuf heap_;
};

}  // namespace gdrpc::simulation
