#include <algorithm>
#include <numeric>

#include <gdrpc/example/kv_transfer/job.h>
#include <gdrpc/example/random_bytes.h>

namespace gdrpc::kv {

Result<std::vector<uint8_t>> LayerContents(const Job& job, size_t layer) {
  std::vector<uint8_t> contents(job.layer_size());
  IOBuf view = IOBuf::Adopt(contents.data(), contents.size());
  GDRPC_RETURN_IF_ERROR(FillRandom(std::mt19937_64(job.seed)() + layer, &view));
  return contents;
}

std::vector<uint32_t> Shuffled(size_t count, std::mt19937_64& random) {
  std::vector<uint32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::shuffle(numbers.begin(), numbers.end(), random);
  return numbers;
}

}  // namespace gdrpc::kv
