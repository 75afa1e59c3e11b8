#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <gdrpc/butil/iobuf.h>
#include <gdrpc/butil/status.h>
#include <gdrpc/rdma/queues.h>

namespace gdrpc::rdma {

// Sends and receives chunks in the caller's registered memory, which the CPU never touches, and
// counts what the NIC still holds. Internal, and for one thread at a time.
class BulkLane {
 public:
  Status Create(const Route& route, const CompletionQueue& cq, uint32_t depth);

  QueuePair& qp() { return qp_; }
  const ibv_qp_cap& shape() const { return qp_.shape(); }
  size_t max_chunk_size() const { return max_chunk_size_; }
  const Status& device_receives() const { return device_receives_; }

  bool sends_full() const { return sends_.outstanding() == shape().max_send_wr; }
  bool receives_full() const { return receives_.outstanding() == shape().max_recv_wr; }

  // The queue must not be full. False, with nothing queued, if the NIC cannot take the chunk.
  bool QueueSend(const IOBuf& chunk, uint32_t tag);
  bool QueueReceive(const IOBuf& chunk);

  // Each returns 0 or the error number of the post.
  int FlushReceives() { return receives_.queued == 0 ? 0 : Post(receives_); }
  int FlushSends() { return sends_.queued == 0 ? 0 : PostSends(); }

  // Failed completions count too. Returns how many sends this one retires.
  size_t OnSent(const ibv_wc& completion) {
    return ValueOf(completion) - std::exchange(sends_.completed, ValueOf(completion));
  }
  void OnReceived() { ++receives_.completed; }

  // Once the queue pair is in the error state: sees to it that the last send yields a completion.
  void MarkEnd();
  // Whether every posted request has completed.
  bool drained() const {
    return sends_.completed == sends_.posted && receives_.completed == receives_.posted;
  }

 private:
  // The NIC copies requests as they are posted, so each batch starts at the front again.
  template <typename Request>
  struct Queue {
    void Create(uint32_t depth, uint32_t segments_each);
    uint64_t outstanding() const { return posted + queued - completed; }

    std::vector<Request> requests;  // Linked in order.
    std::unique_ptr<ibv_sge[]> segments;
    uint32_t max_segments = 0;  // Of one request.
    uint32_t queued = 0;
    uint32_t queued_segments = 0;
    uint64_t posted = 0;
    uint64_t completed = 0;
  };

  template <typename Request>
  Request* Describe(const IOBuf& chunk, Queue<Request>& queue);
  template <typename Request>
  int Post(Queue<Request>& queue);
  int PostSends();

  const Nic* nic_ = nullptr;
  QueuePair qp_;
  Status device_receives_;
  size_t max_chunk_size_ = 0;
  Queue<ibv_send_wr> sends_;
  Queue<ibv_recv_wr> receives_;
  uint32_t unsignalled_sends_ = 0;
  size_t unsignalled_bytes_ = 0;
  bool chain_was_cut_ = false;  // The last live send may be unsignalled.
};

extern template int BulkLane::Post(Queue<ibv_recv_wr>& queue);

}  // namespace gdrpc::rdma
