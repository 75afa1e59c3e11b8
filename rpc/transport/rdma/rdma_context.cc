#include <gdrpc/rdma/nic_set.h>
#include <gdrpc/rpc/transport/rdma/rdma_context.h>

namespace gdrpc {
namespace {

class NicRegistrar final : public Registrar {
 public:
  explicit NicRegistrar(std::shared_ptr<rdma::Nic> nic) : nic_(std::move(nic)) {}

  bool Knows(const Region& region) const override { return nic_->FindKeys(region) != nullptr; }
  Status Register(Region& region) override { return nic_->Register(region).status(); }

 private:
  const std::shared_ptr<rdma::Nic> nic_;
};

}  // namespace

Result<std::vector<rdma::Route>> RdmaContext::Routes(const sockaddr* local_address) {
  {
    // A failure is not remembered, since a driver may load later.
    const std::lock_guard lock(opening_);
    if (nics_ == nullptr) {
      GDRPC_ASSIGN_OR_RETURN(nics_, rdma::NicSet::Open(options_));
    }
  }
  return nics_->Routes(local_address);
}

std::shared_ptr<Registrar> RdmaContext::RegistrarOf(const rdma::Route& route) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Registrar>& registrar = registrars_[route.nic.get()];
  if (registrar == nullptr) registrar = std::make_shared<NicRegistrar>(route.nic);
  return registrar;
}

std::vector<std::shared_ptr<Registrar>> RdmaContext::registrars() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Registrar>> all;
  all.reserve(registrars_.size());
  for (const auto& [nic, registrar] : registrars_) all.push_back(registrar);
  return all;
}

}  // namespace gdrpc
