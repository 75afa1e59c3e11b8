#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <iostream>

#include <gdrpc/test/rpc/peer_process.h>

namespace gdrpc::test {
namespace {

constexpr char kPeerFlag[] = "--peer";

int Serve(Runtime& runtime) {
  Server server(runtime);
  server.Handle(kFetch, [&](ServerCall& call) {
    const size_t size = std::stoul(Must(call.request().to_string()));
    call.response_attachment() = Fill(Must(runtime.Allocate(size, kDevice)), size);
    return Status();
  });
  server.Handle(kEcho, [](ServerCall& call) {
    call.response_attachment() = std::move(call.request_attachment());
    return Status();
  });
  std::atomic<int> wrong = 0;
  // On the loop, so that a cancel which follows cannot keep it from running.
  server.Handle(kCheck,
                [&](ServerCall& call) {
                  const IOBuf& bytes = call.request_attachment();
                  if (!Holds(bytes, bytes.size(), bytes.size())) ++wrong;
                  return Status();
                },
                {}, {.on_loop = true});
  server.Handle(kCountWrong, [&](ServerCall& call) {
    call.response().append(std::to_string(wrong));
    return Status();
  });
  if (!server.Start(":0").ok()) return 1;
  std::cout << server.address() << std::endl;
  return pause();
}

int Call(Runtime& runtime, const Channel& channel) {
  AsyncCall push;
  AsyncCall fetch;
  push.request_attachment() = Must(runtime.Allocate(kPeerTransferSize, kDevice));
  push.Start(channel, kPlace);
  fetch.Start(channel, kHold);
  return pause();
}

int Quit(Runtime& runtime, const Channel& channel) {
  static std::vector<AsyncCall> calls(8);
  static const IOBuf held = Must(runtime.Allocate(kMiB, kDevice));
  for (AsyncCall& call : calls) {
    call.request_attachment() = held;
    call.Start(channel, &call == calls.data() ? kEcho : kPlace);
  }
  return calls.front().Wait().ok() ? 0 : 1;
}

}  // namespace

std::optional<int> RunAsPeer(const std::vector<std::string>& arguments) {
  if (arguments.size() != 6 || arguments[1] != kPeerFlag) return std::nullopt;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const auto role = static_cast<Role>(std::stoi(arguments[2]));
  const auto network = static_cast<Network>(std::stoi(arguments[3]));
  RuntimeOptions options;
  SelectGpu(static_cast<Backend>(std::stoi(arguments[4])), options);
  options.timeout = kNoTimeout;
  // Static, so that it is destroyed after main has returned, and after the calls below.
  static Runtime runtime(options);
  Must(runtime.OpenDevice());
  if (role == Role::kServer) return Serve(runtime);
  const Channel channel = runtime.Connect(arguments[5], {.transport = TransportOf(network)});
  return role == Role::kClient ? Call(runtime, channel) : Quit(runtime, channel);
}

PeerProcess::PeerProcess(Role role, const Testbed& testbed, const std::string& server_address) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) throw std::runtime_error("no pipe");
  output_.reset(ends[0]);
  const UniqueFd write_end(ends[1]);
  std::vector<std::string> arguments = {std::filesystem::read_symlink("/proc/self/exe"),
                                        kPeerFlag,
                                        std::to_string(static_cast<int>(role)),
                                        std::to_string(static_cast<int>(testbed.network)),
                                        std::to_string(static_cast<int>(testbed.gpu)),
                                        server_address};
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, write_end.get(), STDOUT_FILENO);
  const int error = posix_spawn(&pid_, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::runtime_error("cannot start the peer");
}

PeerProcess::~PeerProcess() {
  if (pid_ != 0) Kill();
}

std::string PeerProcess::ReadLine() {
  std::string line;
  for (char c = 0; read(output_.get(), &c, 1) == 1 && c != '\n';) line += c;
  return line;
}

void PeerProcess::Freeze() {
  kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void PeerProcess::Kill() {
  kill(pid_, SIGKILL);
  Wait();
}

int PeerProcess::Wait() {
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

size_t CountDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

}  // namespace gdrpc::test
