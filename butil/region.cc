#include <utility>

#include <gdrpc/butil/region.h>

namespace gdrpc {

Region::~Region() {
  for (Note* note = notes_.load(); note != nullptr;) delete std::exchange(note, note->next_);
}

}  // namespace gdrpc
